// One plane of one scan on a canvas: its voxels, outlines and crosshair, and the pointer's work on it.
import { request, scanAddress } from "./requests.js";

// For each axis that is looked along: the axes that run down and to the right, and the letters from the top, clockwise.
const PLANES = [
  { name: "Axial", down: 1, right: 2, flipped: false, letters: "ALPR" },
  { name: "Coronal", down: 0, right: 2, flipped: true, letters: "SLIR" },
  { name: "Sagittal", down: 0, right: 1, flipped: true, letters: "SPIA" },
];
const COLOURS = { undecided: "#ffc400", accepted: "#4cd964", added: "#4cd964", rejected: "#ff6b6b" };
const WHEEL_PIXELS_A_SLICE = 40;

export class Plane {
  // `study` has the grid, the items and the focus; `viewer` has what all planes share, and hears what happens here.
  constructor(study, axis, viewer) {
    Object.assign(this, PLANES[axis], { study, axis, viewer, zoom: 1, pan: [0, 0], scrolled: 0 });
    this.canvas = Object.assign(document.createElement("canvas"), { tabIndex: 0 });
    this.canvas.dataset.plane = `${study.role} ${this.name}`;
    this.canvas.setAttribute("aria-label", `${this.name} plane of ${study.id}`);
    [this.rows, this.columns] = [study.grid.shape[this.down], study.grid.shape[this.right]];
    this.picture = new OffscreenCanvas(this.columns, this.rows);
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    this.listen();
  }

  get index() {
    return Math.floor(this.study.focus[this.axis]);
  }

  // One request at a time, and then whichever plane is wanted by then, so that fast scrolling builds no queue.
  async update() {
    this.draw();
    const wanted = () => `axis=${this.axis}&index=${this.index}&slab_mm=${this.viewer.slab}`;
    if (this.isLoading) return;
    this.isLoading = true;
    try {
      while (this.loaded !== wanted()) {
        const [query, index] = [wanted(), this.index];
        const response = await request(`${scanAddress(this.study.id)}/plane?${query}`);
        Object.assign(this, { hu: new Int16Array(await response.arrayBuffer()), loaded: query, shown: index });
        this.draw();
      }
    } catch (error) {
      this.viewer.onError(error, this.study);
    } finally {
      this.isLoading = false;
    }
  }

  // From voxels along `right` and `down` to CSS pixels: x = left + scaleX * column, y = top + scaleY * row.
  frame() {
    const { spacing } = this.study.grid;
    const [width, height] = [this.columns * spacing[this.right], this.rows * spacing[this.down]];
    const perMm = this.zoom * Math.min(this.canvas.clientWidth / width, this.canvas.clientHeight / height);
    const sign = this.flipped ? -1 : 1;
    return {
      scaleX: perMm * spacing[this.right],
      scaleY: perMm * spacing[this.down] * sign,
      left: (this.canvas.clientWidth - width * perMm) / 2 + this.pan[0],
      top: (this.canvas.clientHeight - height * perMm * sign) / 2 + this.pan[1],
    };
  }

  voxelAt(event) {
    const [{ scaleX, scaleY, left, top }, box, voxel] = [this.frame(), this.canvas.getBoundingClientRect(), []];
    voxel[this.axis] = (this.shown ?? this.index) + 0.5;
    voxel[this.right] = (event.clientX - box.left - left) / scaleX;
    voxel[this.down] = (event.clientY - box.top - top) / scaleY;
    return voxel;
  }

  huAt(voxel) {
    const [row, column] = [Math.floor(voxel[this.down]), Math.floor(voxel[this.right])];
    return row >= 0 && column >= 0 && column < this.columns ? this.hu?.[row * this.columns + column] : undefined;
  }

  // If the focus has left the picture, as it may when zoomed in, the picture follows.
  revealFocus() {
    const { scaleX, scaleY, left, top } = this.frame();
    const place = [left + scaleX * this.study.focus[this.right], top + scaleY * this.study.focus[this.down]];
    const size = [this.canvas.clientWidth, this.canvas.clientHeight];
    if (place.some((value, i) => value < 0 || value > size[i])) this.pan = this.pan.map((value, i) => value + size[i] / 2 - place[i]);
  }

  paintVoxels() {
    const { level, width } = this.viewer.window;
    const key = `${this.loaded} ${level} ${width}`;
    if (key === this.painted) return;
    const image = new ImageData(this.columns, this.rows);
    for (let i = 0; i < this.hu.length; i++) {
      image.data[4 * i] = image.data[4 * i + 1] = image.data[4 * i + 2] = ((this.hu[i] - level) / width + 0.5) * 255;
      image.data[4 * i + 3] = 255;
    }
    this.picture.getContext("2d").putImageData(image, 0, 0);
    this.painted = key;
  }

  // The edges of a mask's voxels in this plane.
  outline({ mask }, { scaleX, scaleY, left, top }) {
    const [path, voxel] = [new Path2D(), []];
    voxel[this.axis] = this.shown - mask.start[this.axis];
    const has = (row, column) => {
      [voxel[this.down], voxel[this.right]] = [row, column];
      const bit = (voxel[0] * mask.shape[1] + voxel[1]) * mask.shape[2] + voxel[2];
      return voxel.every((value, i) => value >= 0 && value < mask.shape[i]) && (mask.bytes[bit >> 3] & (128 >> bit % 8)) > 0;
    };
    if (voxel[this.axis] < 0 || voxel[this.axis] >= mask.shape[this.axis]) return path;
    for (let row = 0; row <= mask.shape[this.down]; row++) {
      for (let column = 0; column <= mask.shape[this.right]; column++) {
        const [x, y] = [left + scaleX * (column + mask.start[this.right]), top + scaleY * (row + mask.start[this.down])];
        if (has(row, column) !== has(row - 1, column)) path.rect(x, y, scaleX, 0);
        if (has(row, column) !== has(row, column - 1)) path.rect(x, y, 0, scaleY);
      }
    }
    return path;
  }

  draw() {
    const { canvas, study } = this;
    if (!this.hu || !canvas.clientWidth) return;
    [canvas.width, canvas.height] = [canvas.clientWidth * devicePixelRatio, canvas.clientHeight * devicePixelRatio];
    const [context, frame] = [canvas.getContext("2d"), this.frame()];
    this.paintVoxels();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.save();
    context.transform(frame.scaleX, 0, 0, frame.scaleY, frame.left, frame.top);
    context.drawImage(this.picture, 0, 0);
    context.restore();
    if (this.viewer.showsOutlines) this.drawMarks(context, frame);
    this.drawLabels(context);
    canvas.dataset.shown = this.shown;
  }

  drawMarks(context, frame) {
    for (const item of this.study.items) {
      Object.assign(context, { strokeStyle: COLOURS[item.verdict], lineWidth: item.id === this.viewer.selected ? 2 : 1 });
      context.stroke(this.outline(item, frame));
    }
    const [x, y] = [frame.left + frame.scaleX * this.study.focus[this.right], frame.top + frame.scaleY * this.study.focus[this.down]];
    context.fillStyle = "#4da3ffaa";
    for (const start of [-60, 30]) {
      context.fillRect(x + start, y, 30, 1);
      context.fillRect(x, y + start, 1, 30);
    }
  }

  drawLabels(context) {
    const [width, height] = [this.canvas.clientWidth, this.canvas.clientHeight];
    Object.assign(context, { font: "13px system-ui", fillStyle: "#fff", shadowColor: "#000", shadowBlur: 3, textAlign: "center" });
    const places = [[width / 2, 30], [width - 10, height / 2], [width / 2, height - 6], [10, height / 2]];
    places.forEach((place, i) => context.fillText(this.letters[i], ...place));
    context.textAlign = "left";
    const which = this.study.role === "earlier" ? `Earlier, ${this.study.date}. ` : "";
    const place = this.study.grid.toWorld(this.study.focus.with(this.axis, this.shown + 0.5))[2 - this.axis];
    context.fillText(`${which}${"zyx"[this.axis]} = ${place.toFixed(1)} mm`, 6, 15);
  }

  step(slices) {
    this.viewer.onFocus(this.study, this.study.focus.with(this.axis, this.index + 0.5 + slices));
  }

  zoomBy(factor, around = [0, 0]) {
    const zoom = Math.min(Math.max(this.zoom * factor, 1), 30);
    this.pan = zoom === 1 ? [0, 0] : this.pan.map((value, i) => around[i] + ((value - around[i]) * zoom) / this.zoom);
    this.zoom = zoom;
    this.draw();
  }

  onWheel(event) {
    event.preventDefault();
    if (event.ctrlKey) {
      const around = [event.offsetX - this.canvas.clientWidth / 2, event.offsetY - this.canvas.clientHeight / 2];
      return this.zoomBy(Math.exp(-Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY), 30) / 120), around);
    }
    this.scrolled += event.deltaMode ? WHEEL_PIXELS_A_SLICE : Math.abs(event.deltaY);
    if (this.scrolled < WHEEL_PIXELS_A_SLICE) return;
    this.scrolled = 0;
    this.step(-Math.sign(event.deltaY));
  }

  onDrag(event, [dx, dy]) {
    const tool = event.buttons & 2 ? "window" : event.buttons & 4 || event.shiftKey ? "pan" : this.viewer.tool;
    if (tool === "window") this.viewer.onWindow(this.viewer.window.level + 2 * dy, this.viewer.window.width + 4 * dx);
    if (tool === "pan") this.pan = [this.pan[0] + dx, this.pan[1] + dy];
    if (tool === "zoom") this.zoomBy(Math.exp(-dy / 150));
    if (tool === "scroll" && Math.abs((this.scrolled -= dy)) > 6) {
      this.step(Math.sign(this.scrolled));
      this.scrolled = 0;
    }
    this.draw();
  }

  listen() {
    let last = null;
    let hasDragged = false;
    const on = (name, handler) => this.canvas.addEventListener(name, handler, { passive: false });
    on("wheel", (event) => this.onWheel(event));
    on("contextmenu", (event) => event.preventDefault());
    on("pointerdown", (event) => {
      [last, hasDragged, this.viewer.active] = [event, false, this];
      this.canvas.setPointerCapture(event.pointerId);
    });
    on("pointermove", (event) => {
      this.viewer.onPointer(this, this.voxelAt(event));
      const move = last && [event.clientX - last.clientX, event.clientY - last.clientY];
      if (!move || (!hasDragged && Math.hypot(...move) < 4)) return;
      [last, hasDragged] = [event, true];
      this.onDrag(event, move);
    });
    on("pointerup", (event) => {
      if (last && !hasDragged && event.button === 0) this.viewer.onClick(this, this.voxelAt(event));
      last = null;
    });
    on("pointercancel", () => (last = null));
  }
}

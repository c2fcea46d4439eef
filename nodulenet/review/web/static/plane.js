// One plane of one scan on a canvas: its voxels, outlines and crosshair, and the pointer's work on it.
import { DRAWING_TOOLS } from "./drawing.js";
import { request, scanAddress } from "./requests.js";

// For each axis that is looked along: the axes that run down and to the right, and the letters from the top, clockwise.
const PLANES = [
  { name: "Axial", down: 1, right: 2, flipped: false, letters: "ALPR" },
  { name: "Coronal", down: 0, right: 2, flipped: true, letters: "SLIR" },
  { name: "Sagittal", down: 0, right: 1, flipped: true, letters: "SPIA" },
];
const COLOURS = { undecided: "#ffc400", accepted: "#4cd964", added: "#4cd964", rejected: "#ff6b6b", proposed: "#ff5af0" };
const WHEEL_PIXELS_A_SLICE = 40;
const DRAG_PIXELS_A_SLICE = 6;
const CLICK_PIXELS = 4; // A pointer that moves less has clicked.
const CROSSHAIR_GAP = 30;
const CROSSHAIR_ARM = 30;
const LABEL_HEIGHT = 17;
const MOST_ZOOM = 30;
const RIGHT_BUTTON = 2;
const MIDDLE_BUTTON = 4;

export class Plane {
  // `study` has the grid, the items and the focus; `viewer` has what all planes share, and hears what happens here.
  constructor(study, axis, viewer) {
    Object.assign(this, PLANES[axis], { study, axis, viewer, zoom: 1, pan: [0, 0], scrolled: 0 });
    this.canvas = Object.assign(document.createElement("canvas"), { tabIndex: 0 });
    this.canvas.dataset.plane = `${study.role} ${this.name}`;
    this.canvas.setAttribute("aria-label", `${this.name} plane of ${study.id}`);
    this.rows = study.grid.shape[this.down];
    this.columns = study.grid.shape[this.right];
    this.picture = new OffscreenCanvas(this.columns, this.rows);
    this.pointer = null; // its last event, while it is over the canvas
    this.stroke = null; // the voxels of a drawing tool's drag
    new ResizeObserver(() => this.draw()).observe(this.canvas);
    this.listen();
  }

  get index() {
    return Math.floor(this.study.focus[this.axis]);
  }

  get tool() {
    return this.study.role === "current" ? DRAWING_TOOLS[this.viewer.mode] : undefined;
  }

  get query() {
    const { slab } = this.viewer;
    return `axis=${this.axis}&index=${this.index}&slab_mm=${slab}&depths=${slab > 0}`;
  }

  // One request at a time, and then whichever plane is wanted by then, so that fast scrolling builds no queue.
  async update() {
    this.draw();
    if (this.isLoading) return;
    this.isLoading = true;
    try {
      while (this.loaded !== this.query) {
        const { query, index } = this;
        const response = await request(`${scanAddress(this.study.id)}/plane?${query}`);
        const values = new Int16Array(await response.arrayBuffer());
        const count = this.rows * this.columns;
        Object.assign(this, { hu: values.subarray(0, count), depths: values.subarray(count), loaded: query, shown: index });
        this.draw();
        if (this.pointer) this.viewer.onPointer(this, this.shownVoxelAt(this.pointer));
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
    const width = this.columns * spacing[this.right];
    const height = this.rows * spacing[this.down];
    const perMm = this.zoom * Math.min(this.canvas.clientWidth / width, this.canvas.clientHeight / height);
    const sign = this.flipped ? -1 : 1;
    return {
      perMm,
      scaleX: perMm * spacing[this.right],
      scaleY: perMm * spacing[this.down] * sign,
      left: (this.canvas.clientWidth - width * perMm) / 2 + this.pan[0],
      top: (this.canvas.clientHeight - height * perMm * sign) / 2 + this.pan[1],
    };
  }

  pixelOf(voxel) {
    const { scaleX, scaleY, left, top } = this.frame();
    return [left + scaleX * voxel[this.right], top + scaleY * voxel[this.down]];
  }

  // In the plane itself.
  voxelAt(event) {
    const { scaleX, scaleY, left, top } = this.frame();
    const box = this.canvas.getBoundingClientRect();
    const voxel = [];
    voxel[this.axis] = (this.shown ?? this.index) + 0.5;
    voxel[this.right] = (event.clientX - box.left - left) / scaleX;
    voxel[this.down] = (event.clientY - box.top - top) / scaleY;
    return voxel;
  }

  // On a MIP, that is the bright voxel, whichever plane it lies in.
  shownVoxelAt(event) {
    const voxel = this.voxelAt(event);
    const depth = this.depths?.[this.offsetOf(voxel)];
    return depth === undefined ? voxel : voxel.with(this.axis, depth + 0.5);
  }

  offsetOf(voxel) {
    const row = Math.floor(voxel[this.down]);
    const column = Math.floor(voxel[this.right]);
    return row >= 0 && column >= 0 && column < this.columns ? row * this.columns + column : -1;
  }

  huAt(voxel) {
    return this.hu?.[this.offsetOf(voxel)];
  }

  // If the focus has left the picture, as it may when zoomed in, the picture follows.
  revealFocus() {
    const place = this.pixelOf(this.study.focus);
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
  outline({ mask }) {
    const { scaleX, scaleY, left, top } = this.frame();
    const path = new Path2D();
    const voxel = [];
    voxel[this.axis] = this.shown - mask.start[this.axis];
    const has = (row, column) => {
      voxel[this.down] = row;
      voxel[this.right] = column;
      const bit = (voxel[0] * mask.shape[1] + voxel[1]) * mask.shape[2] + voxel[2];
      return voxel.every((value, i) => value >= 0 && value < mask.shape[i]) && (mask.bytes[bit >> 3] & (128 >> bit % 8)) > 0;
    };
    if (voxel[this.axis] < 0 || voxel[this.axis] >= mask.shape[this.axis]) return path;
    for (let row = 0; row <= mask.shape[this.down]; row++) {
      for (let column = 0; column <= mask.shape[this.right]; column++) {
        const x = left + scaleX * (column + mask.start[this.right]);
        const y = top + scaleY * (row + mask.start[this.down]);
        if (has(row, column) !== has(row - 1, column)) path.rect(x, y, scaleX, 0);
        if (has(row, column) !== has(row, column - 1)) path.rect(x, y, 0, scaleY);
      }
    }
    return path;
  }

  draw() {
    const { canvas } = this;
    if (!this.hu || !canvas.clientWidth) return;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    const context = canvas.getContext("2d");
    const frame = this.frame();
    this.paintVoxels();
    context.scale(devicePixelRatio, devicePixelRatio);
    context.save();
    context.transform(frame.scaleX, 0, 0, frame.scaleY, frame.left, frame.top);
    context.drawImage(this.picture, 0, 0);
    context.restore();
    if (this.viewer.showsOutlines || this.tool) this.drawMarks(context);
    this.drawTool(context);
    this.drawLabels(context);
    canvas.dataset.shown = this.shown;
  }

  drawMarks(context) {
    const { items, proposed, selected, focus } = this.study;
    for (const item of proposed ? [...items, proposed] : items) {
      Object.assign(context, { strokeStyle: COLOURS[item.verdict], lineWidth: item.id === selected || item === proposed ? 2 : 1 });
      context.stroke(this.outline(item));
    }
    const [x, y] = this.pixelOf(focus);
    context.fillStyle = "#4da3ffaa";
    for (const start of [-CROSSHAIR_GAP - CROSSHAIR_ARM, CROSSHAIR_GAP]) {
      context.fillRect(x + start, y, CROSSHAIR_ARM, 1);
      context.fillRect(x, y + start, 1, CROSSHAIR_ARM);
    }
  }

  drawTool(context) {
    if (this.stroke) this.tool?.draw(context, this, this.stroke, this.viewer);
    else if (this.pointer && this.tool?.hasSize) this.tool.draw(context, this, [this.voxelAt(this.pointer)], this.viewer);
  }

  // On a dark ground of its own, so that it is legible on white too.
  label(context, text, x, y, align) {
    const PADDING = 3;
    Object.assign(context, { font: "13px system-ui", textAlign: "left", textBaseline: "middle", fillStyle: "#000c" });
    const { width } = context.measureText(text);
    const left = align === "center" ? x - width / 2 : x;
    context.fillRect(left - PADDING, y - LABEL_HEIGHT / 2, width + 2 * PADDING, LABEL_HEIGHT);
    context.fillStyle = "#fff";
    context.fillText(text, left, y);
  }

  drawLabels(context) {
    const { clientWidth: width, clientHeight: height } = this.canvas;
    const { role, date, grid, focus, sliceNumbers } = this.study;
    const edge = LABEL_HEIGHT / 2 + 1;
    const places = [[width / 2, edge + LABEL_HEIGHT], [width - edge, height / 2], [width / 2, height - edge], [edge, height / 2]];
    places.forEach((place, i) => this.label(context, this.letters[i], ...place, "center"));
    const millimetres = grid.toWorld(focus.with(this.axis, this.shown + 0.5))[2 - this.axis];
    const number = this.axis === 0 ? sliceNumbers?.[this.shown] : undefined;
    const parts = [role === "earlier" && `Earlier, ${date}`, number !== undefined && `Slice ${number}`, `${"zyx"[this.axis]} = ${millimetres.toFixed(1)} mm`];
    this.canvas.dataset.caption = parts.filter(Boolean).join(" · ");
    this.label(context, this.canvas.dataset.caption, edge, edge);
  }

  step(slices) {
    this.viewer.onFocus(this.study, this.study.focus.with(this.axis, this.index + 0.5 + slices));
  }

  // `around` is from the canvas's centre; by default, the crosshair stays where it is.
  zoomBy(factor, around = this.fromCentre(this.pixelOf(this.study.focus))) {
    const zoom = Math.min(Math.max(this.zoom * factor, 1), MOST_ZOOM);
    this.pan = zoom === 1 ? [0, 0] : this.pan.map((value, i) => around[i] + ((value - around[i]) * zoom) / this.zoom);
    this.zoom = zoom;
    this.draw();
  }

  fromCentre([x, y]) {
    return [x - this.canvas.clientWidth / 2, y - this.canvas.clientHeight / 2];
  }

  onWheel(event) {
    event.preventDefault();
    if (event.ctrlKey) {
      const factor = Math.exp((-Math.sign(event.deltaY) * Math.min(Math.abs(event.deltaY), 30)) / 120);
      return this.zoomBy(factor, this.fromCentre([event.offsetX, event.offsetY]));
    }
    this.scrolled += event.deltaMode ? WHEEL_PIXELS_A_SLICE : Math.abs(event.deltaY);
    if (this.scrolled < WHEEL_PIXELS_A_SLICE || this.stroke) return;
    this.scrolled = 0;
    this.step(-Math.sign(event.deltaY));
  }

  onDrag(event, [dx, dy]) {
    let { dragging } = this.viewer;
    if (event.buttons & RIGHT_BUTTON) dragging = "window";
    else if (event.buttons & MIDDLE_BUTTON || event.shiftKey) dragging = "pan";
    if (dragging === "window") this.viewer.onWindow(this.viewer.window.level + 2 * dy, this.viewer.window.width + 4 * dx);
    if (dragging === "pan") this.pan = [this.pan[0] + dx, this.pan[1] + dy];
    if (dragging === "zoom") this.zoomBy(Math.exp(-dy / 150));
    if (dragging === "scroll" && Math.abs((this.scrolled -= dy)) > DRAG_PIXELS_A_SLICE) {
      this.step(Math.sign(this.scrolled));
      this.scrolled = 0;
    }
  }

  listen() {
    let last = null; // the event that a drag goes on from
    let hasDragged = false;
    const on = (name, handler) => this.canvas.addEventListener(name, handler, { passive: false });
    const end = () => {
      last = this.stroke = null;
      this.draw();
    };
    on("wheel", (event) => this.onWheel(event));
    on("contextmenu", (event) => event.preventDefault());
    on("pointerdown", (event) => {
      this.canvas.setPointerCapture(event.pointerId);
      hasDragged = false;
      if (this.tool && event.button === 0 && !event.shiftKey) this.stroke = [this.voxelAt(event)];
      else last = event;
      this.viewer.active = this;
    });
    on("pointermove", (event) => {
      this.pointer = event;
      this.viewer.active = this;
      this.viewer.onPointer(this, this.shownVoxelAt(event));
      this.stroke?.push(this.voxelAt(event));
      const move = last && [event.clientX - last.clientX, event.clientY - last.clientY];
      if (move && (hasDragged || Math.hypot(...move) >= CLICK_PIXELS)) {
        last = event;
        hasDragged = true;
        this.onDrag(event, move);
      }
      if (this.tool || hasDragged) this.draw();
    });
    on("pointerup", (event) => {
      if (this.stroke && this.tool) this.viewer.onDrawn(this.tool.decision(this, this.stroke, this.viewer));
      else if (last && !hasDragged && event.button === 0) this.viewer.onClick(this, this.shownVoxelAt(event));
      end();
    });
    on("pointercancel", end);
    on("pointerleave", () => {
      this.pointer = null;
      this.draw();
    });
  }
}

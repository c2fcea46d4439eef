// The planes of the current scan and of the earlier one, and what they share.
import { byId } from "./findings.js";
import { Grid, carried, minus } from "./geometry.js";
import { Plane } from "./plane.js";
import { getJson, scanAddress } from "./requests.js";

const NARROWEST_WINDOW = 10;
const CLICK_MARGIN_MM = 1;
const inWords = (point) => `${point.map((value) => value.toFixed(1)).join(", ")} mm LPS`;

export function unpacked(item) {
  item.mask.bytes = Uint8Array.from(atob(item.mask.bits), (letter) => letter.charCodeAt(0));
  return item;
}

// From a voxel to the nearest of a finding's. One that was stored without an outline counts as a ball.
function distanceMm(item, voxel, grid) {
  const { start, shape, bytes } = item.mask;
  if (!bytes.length) return Math.max(Math.hypot(...minus(item.center_mm, grid.toWorld(voxel))) - item.diameter_mm / 2, 0);
  const within = minus(voxel, start);
  const [planes, rows, columns] = within.map((value, axis) => {
    const reach = CLICK_MARGIN_MM / grid.spacing[axis];
    const first = Math.max(Math.floor(value - reach), 0);
    const length = Math.min(Math.floor(value + reach) + 1, shape[axis]) - first;
    return Array.from({ length }, (_, index) => first + index);
  });
  const gap = (index, axis) => Math.max(index - within[axis], within[axis] - index - 1, 0) * grid.spacing[axis];
  let nearest = Infinity;
  for (const z of planes) for (const y of rows) for (const x of columns) {
    const bit = (z * shape[1] + y) * shape[2] + x;
    if (bytes[bit >> 3] & (128 >> bit % 8)) nearest = Math.min(nearest, Math.hypot(...[z, y, x].map(gap)));
  }
  return nearest;
}

// The finding whose outline holds a point, or nearly does. Of several, the smallest that is not rejected.
export function itemAt(study, point) {
  const voxel = study.grid.toVoxel(point);
  const near = study.items.map((item) => ({ item, gap: distanceMm(item, voxel, study.grid) })).filter(({ gap }) => gap <= CLICK_MARGIN_MM);
  const isRejected = ({ item }) => item.verdict === "rejected";
  near.sort((a, b) => a.gap - b.gap || isRejected(a) - isRejected(b) || a.item.diameter_mm - b.item.diameter_mm);
  return near[0]?.item;
}

export class Views {
  window = { level: -600, width: 1500 };
  slab = 0;
  dragging = "window";
  showsOutlines = true;
  mode = null; // a drawing tool's name, "add" or "match"
  brushMm = 5;
  isBall = false;
  planes = [];
  earlier = null;
  landmarks = [];

  // `listener` has `onPoint(study, point)`, `onDrawn(decision)` and `onError(error, study)`.
  constructor(about, listener) {
    Object.assign(this, listener);
    this.current = this.addStudy(about, "current");
    [this.active] = this.planes;
  }

  addStudy({ id, date, grid: geometry, items }, role) {
    const grid = new Grid(geometry);
    const study = { id, date, role, grid, items: items.map(unpacked), focus: grid.shape.map((side) => side / 2) };
    const planes = [0, 1, 2].map((axis) => new Plane(study, axis, this));
    byId("planes").append(...planes.map((plane) => plane.canvas));
    this.planes.push(...planes);
    const showNumbers = (numbers) => {
      study.sliceNumbers = numbers;
      this.draw();
    };
    getJson(`${scanAddress(id)}/slices`).then(showNumbers, (error) => this.onError(error, study));
    return study;
  }

  // With no `about`, none is shown.
  showEarlier(about) {
    if (about && about.id === this.earlier?.id) {
      this.earlier.items = about.items.map(unpacked);
      return this.draw();
    }
    for (const plane of this.planes.splice(3)) plane.canvas.remove();
    [this.active] = this.planes;
    this.earlier = about && this.addStudy(about, "earlier");
    byId("planes").classList.toggle("paired", Boolean(about));
    this.onFocus(this.current, this.current.focus);
  }

  draw() {
    this.planes.forEach((plane) => plane.draw());
  }

  goTo(point) {
    this.onFocus(this.current, this.current.grid.toVoxel(point));
    this.planes.forEach((plane) => plane.revealFocus());
  }

  onFocus(study, voxel) {
    study.focus = study.grid.clamped(voxel);
    const other = study === this.current ? this.earlier : this.current;
    if (other && this.landmarks.length) {
      const point = carried(study.grid.toWorld(study.focus), this.landmarks, study === this.current ? 1 : 0);
      other.focus = other.grid.clamped(other.grid.toVoxel(point));
    }
    byId("focus").value = inWords(this.current.grid.toWorld(this.current.focus));
    this.planes.forEach((plane) => plane.update());
  }

  onWindow(level, width) {
    this.window = { level, width: Math.max(width, NARROWEST_WINDOW) };
    byId("window").value = `level ${Math.round(level)}, width ${Math.round(this.window.width)}`;
    this.draw();
  }

  onPointer(plane, voxel) {
    byId("pointer").value = `${plane.huAt(voxel) ?? "–"} HU at ${inWords(plane.study.grid.toWorld(voxel))}`;
  }

  onClick(plane, voxel) {
    this.onFocus(plane.study, voxel);
    this.onPoint(plane.study, plane.study.grid.toWorld(voxel));
  }
}

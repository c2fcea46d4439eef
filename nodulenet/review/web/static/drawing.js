// The tools that change an outline by dragging. Each says what it shows meanwhile, and which decision it ends in.
import { minus } from "./geometry.js";

const PAINT = "#4cd96466";
const DROP = "#ff6b6b66";
const SHORTEST_DRAG_MM = 1;
const FAR_PIXELS = 10000;
const length = (first, last) => Math.hypot(...minus(last, first));
const inWorld = (plane, voxels) => voxels.map((voxel) => plane.study.grid.toWorld(voxel));

function brush(action, colour, hint) {
  return {
    hint,
    hasSize: true,
    draw(context, plane, voxels, { brushMm }) {
      const path = new Path2D();
      for (const voxel of [voxels[0], ...voxels]) path.lineTo(...plane.pixelOf(voxel));
      path.lineTo(...plane.pixelOf(voxels.at(-1)).map((value) => value + 0.01)); // so that a click leaves a dot
      Object.assign(context, { strokeStyle: colour, lineWidth: brushMm * plane.frame().perMm, lineCap: "round", lineJoin: "round" });
      context.stroke(path);
    },
    decision: (plane, voxels, { brushMm, isBall }) => ({
      action,
      points: inWorld(plane, voxels),
      diameter_mm: brushMm,
      axis: isBall ? null : plane.axis,
    }),
  };
}

const cut = {
  hint: "Drag a line. All beyond it goes, in every slice; the crosshair's side stays.",
  draw(context, plane, voxels) {
    const [first, last, kept] = [voxels[0], voxels.at(-1), plane.study.focus].map((voxel) => plane.pixelOf(voxel));
    const along = minus(last, first);
    const side = Math.sign(along[0] * (kept[1] - first[1]) - along[1] * (kept[0] - first[0]));
    context.save();
    context.translate(...first);
    context.rotate(Math.atan2(along[1], along[0]));
    context.fillStyle = DROP;
    context.fillRect(-FAR_PIXELS, 0, 2 * FAR_PIXELS, -side * FAR_PIXELS);
    context.restore();
  },
  decision(plane, voxels) {
    const [first, last, point] = inWorld(plane, [voxels[0], voxels.at(-1), plane.study.focus]);
    return length(first, last) >= SHORTEST_DRAG_MM && { action: "cut", points: [first, last], axis: plane.axis, point };
  },
};

const outline = {
  hint: "Drag from the nodule's centre to just beyond its edge.",
  draw(context, plane, voxels) {
    const radiusMm = length(...inWorld(plane, [voxels[0], voxels.at(-1)]));
    const [x, y] = plane.pixelOf(voxels[0]);
    Object.assign(context, { strokeStyle: "#4da3ff", lineWidth: 1.5 });
    context.beginPath();
    context.arc(x, y, radiusMm * plane.frame().perMm, 0, 2 * Math.PI);
    context.stroke();
    plane.label(context, `${(2 * radiusMm).toFixed(0)} mm`, x, y, "center");
  },
  decision(plane, voxels) {
    const [point, edge] = inWorld(plane, [voxels[0], voxels.at(-1)]);
    return length(point, edge) >= SHORTEST_DRAG_MM && { action: "outline", point, diameter_mm: 2 * length(point, edge) };
  },
};

export const DRAWING_TOOLS = {
  paint: brush("paint", PAINT, "Drag to add to the chosen finding."),
  erase: brush("erase", DROP, "Drag to take from the chosen finding."),
  cut,
  outline,
};

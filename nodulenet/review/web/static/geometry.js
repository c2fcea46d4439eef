// Voxel coordinates are z, y, x and continuous: voxel i spans [i, i + 1). The world is LPS millimetres, x, y, z.
const AXES = [0, 1, 2];
const cross = (a, b) => AXES.map((i) => a[(i + 1) % 3] * b[(i + 2) % 3] - a[(i + 2) % 3] * b[(i + 1) % 3]);
const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
export const minus = (a, b) => a.map((value, i) => value - b[i]);

export class Grid {
  constructor({ shape, origin, steps }) {
    Object.assign(this, { shape, origin, steps });
    this.spacing = steps.map((step) => Math.hypot(...step));
  }

  toWorld(voxel) {
    return AXES.map((i) => this.origin[i] + dot(voxel.map((value) => value - 0.5), this.steps.map((step) => step[i])));
  }

  toVoxel(point) {
    return AXES.map((axis) => {
      const normal = cross(this.steps[(axis + 1) % 3], this.steps[(axis + 2) % 3]);
      return dot(minus(point, this.origin), normal) / dot(this.steps[axis], normal) + 0.5;
    });
  }

  clamped(voxel) {
    return voxel.map((value, axis) => Math.min(Math.max(value, 0.01), this.shape[axis] - 0.01));
  }
}

// Moves a point as the landmarks around it move. Each landmark is a pair of points; `from` is 0 or 1.
export function carried(point, landmarks, from) {
  const weights = landmarks.map((pair) => 1 / (Math.hypot(...minus(pair[from], point)) ** 4 + 1e-3));
  const total = weights.reduce((sum, weight) => sum + weight);
  const moves = landmarks.map((pair) => minus(pair[1 - from], pair[from]));
  return AXES.map((i) => point[i] + moves.reduce((sum, move, index) => sum + move[i] * weights[index], 0) / total);
}

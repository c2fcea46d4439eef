const WHEEL_PIXELS_A_SLICE = 50;
const WHEEL_PAUSE_MS = 60; // A trackpad sends a flood of events.

for (const view of document.querySelectorAll(".view")) {
  const slider = view.querySelector("input");
  const picture = view.querySelector("svg");
  const outlines = view.querySelectorAll("path");
  let [scrolled, lastStep] = [0, -Infinity];

  const show = (index) => {
    picture.viewBox.baseVal.y = index * picture.viewBox.baseVal.height;
    view.querySelector("output").value = outlines[index].dataset.caption;
  };
  slider.addEventListener("input", () => show(slider.valueAsNumber));
  picture.addEventListener("click", () => slider.focus({ preventScroll: true }));
  view.addEventListener("mouseleave", () => slider.blur());
  window.addEventListener("beforeprint", () => show(Number(slider.defaultValue)));
  window.addEventListener("afterprint", () => show(slider.valueAsNumber));

  // Only a chosen view takes the wheel, and only while it has slices left, so that the page itself still scrolls.
  picture.addEventListener("wheel", (event) => {
    const next = slider.valueAsNumber - Math.sign(event.deltaY); // as the arrow keys go
    if (document.activeElement !== slider || !outlines[next]) return;
    event.preventDefault();
    scrolled += event.deltaMode ? WHEEL_PIXELS_A_SLICE : Math.abs(event.deltaY);
    if (scrolled < WHEEL_PIXELS_A_SLICE || event.timeStamp - lastStep < WHEEL_PAUSE_MS) return;
    [scrolled, lastStep] = [0, event.timeStamp];
    show((slider.valueAsNumber = next));
  }, { passive: false });
}

// Where rings overlap, a click means the one whose centre is nearest.
for (const projection of document.querySelectorAll(".projection")) {
  projection.addEventListener("click", (event) => {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(projection.getScreenCTM().inverse());
    const distance = ({ cx, cy }) => Math.hypot(point.x - cx.baseVal.value, point.y - cy.baseVal.value);
    const rings = [...projection.querySelectorAll("circle.ring")].filter((ring) => distance(ring) <= ring.r.baseVal.value);
    if (!rings.length) return;
    event.preventDefault();
    const target = rings.sort((a, b) => distance(a) - distance(b))[0].parentNode.getAttribute("href");
    location.hash = target;
    document.querySelector(target).scrollIntoView(); // Setting the same hash again scrolls nowhere.
  });
}

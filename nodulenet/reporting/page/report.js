for (const view of document.querySelectorAll(".view")) {
  const slider = view.querySelector("input");
  const picture = view.querySelector("svg");
  const outlines = view.querySelectorAll("path");
  const show = () => {
    picture.viewBox.baseVal.y = slider.valueAsNumber * picture.viewBox.baseVal.height;
    view.querySelector("output").value = outlines[slider.valueAsNumber].dataset.caption;
  };
  slider.addEventListener("input", show);
  picture.addEventListener("click", () => slider.focus({ preventScroll: true }));
  // Only a chosen view takes the wheel, so that the page itself still scrolls.
  picture.addEventListener("wheel", (event) => {
    if (document.activeElement !== slider) return;
    event.preventDefault();
    slider.valueAsNumber += Math.sign(event.deltaY);
    show();
  }, { passive: false });
}

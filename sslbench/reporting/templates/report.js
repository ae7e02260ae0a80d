// Sorting. Each section of the leaderboard is sorted apart, and rows without a value go last.
const headings = document.querySelectorAll("#leaderboard th[data-first]");
for (const heading of headings) {
  heading.addEventListener("click", () => {
    const flipped = { ascending: "descending", descending: "ascending" };
    const order = flipped[heading.getAttribute("aria-sort")] ?? heading.dataset.first;
    const sign = order === "ascending" ? 1 : -1;
    headings.forEach((other) => other.removeAttribute("aria-sort"));
    heading.setAttribute("aria-sort", order);
    const compare = (first, second) => {
      const [a, b] = [first, second].map((row) => row.cells[heading.cellIndex]);
      if (heading.cellIndex === 0) {
        return sign * a.textContent.localeCompare(b.textContent, undefined, { numeric: true });
      }
      const [x, y] = [a, b].map((cell) => parseFloat(cell.dataset.value));
      return isNaN(x) || isNaN(y) ? isNaN(x) - isNaN(y) : sign * (x - y);
    };
    for (const body of heading.closest("table").tBodies) {
      body.append(...[...body.querySelectorAll("tr:not(.title)")].sort(compare));
    }
  });
}

// Picking a model in any legend picks it in every plot.
for (const button of document.querySelectorAll(".legend button")) {
  button.addEventListener("click", () => {
    for (const pen of document.querySelectorAll(`[data-model="${button.dataset.model}"]`)) {
      const isPicked = pen.classList.toggle("picked");
      if (pen.matches("button")) pen.setAttribute("aria-pressed", isPicked);
    }
    document.body.classList.toggle("picking", document.querySelector(".picked") !== null);
  });
}

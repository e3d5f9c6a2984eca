// Each figure gets a link that saves it. That comes first, so that it is saved as it was drawn.
for (const figure of document.querySelectorAll("figure")) {
  const picture = figure.querySelector("img, svg");
  const link = document.createElement("a");
  link.href = picture.src ?? URL.createObjectURL(
    new Blob([new XMLSerializer().serializeToString(picture)], { type: "image/svg+xml" }),
  );
  link.download = `${figure.dataset.name ?? (picture.className || "figure")}.svg`;
  link.className = "save";
  link.textContent = "Save as SVG";
  picture.after(link);
}

// Choosing a cell or an edge shows its template beside the figure.
for (const group of document.querySelectorAll(".choices")) {
  const about = group.querySelectorAll("template"), panel = group.querySelector("aside");
  const marks = [];
  group.querySelectorAll(group.dataset.marks).forEach((mark, place) => {
    marks[mark.parentNode.id.match(/^edge-(\d+)/)?.[1] ?? place] = mark;
  });
  const choose = (number) => {
    marks.forEach((mark, other) => mark.classList.toggle("chosen", other === number));
    panel.replaceChildren(about[number].content.cloneNode(true));
  };
  const show = (number) => {
    choose(number);
    panel.scrollIntoView({ block: "nearest" });
  };
  const isCircuit = group.classList.contains("circuit");
  marks.forEach((mark, number) => {
    // A thin edge is hard to hit, so it gets a wide, unseen twin beneath all the edges.
    const twins = isCircuit ? [mark.cloneNode()] : [];
    for (const twin of twins) {
      twin.classList.add("twin");
      mark.parentNode.parentNode.prepend(twin);
    }
    for (const target of [mark, ...twins]) target.addEventListener("click", () => show(number));
    mark.addEventListener("keydown", (event) => event.key === "Enter" && show(number));
    mark.setAttribute("role", "button");
    mark.setAttribute("aria-label", about[number].dataset.title);
    mark.tabIndex = 0;
  });
  for (const button of group.querySelectorAll("button")) {
    button.addEventListener("click", () => show(Number(button.dataset.choice)));
  }
  choose(Number(group.dataset.chosen));
}

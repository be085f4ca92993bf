document.addEventListener("DOMContentLoaded", () => {
  // A figure opens at its full size, which on a phone is the only way to read it.
  for (const image of document.querySelectorAll("article img:not(.sphx-glr-thumbcontainer *)")) {
    if (image.closest("a")) continue;
    const link = Object.assign(document.createElement("a"), {
      className: "figure-link",
      href: image.srcset.split(",").pop().trim().split(" ")[0] || image.src,
      title: "Open the figure at full size",
    });
    image.replaceWith(link);
    link.append(image);
  }

  // A phone shows no scroll bar, so say when a table is wider than the screen.
  for (const box of document.querySelectorAll("article .table-wrapper")) {
    const hint = Object.assign(document.createElement("p"), {
      className: "scroll-hint",
      textContent: "Scroll sideways for the rest of this table →",
    });
    const update = () => (hint.hidden = box.scrollWidth <= box.clientWidth + 1);
    update(); // at once, or the page would move after the browser has scrolled to a heading
    box.before(hint);
    new ResizeObserver(update).observe(box);
  }

  // Servers refuse a long address. A pasted traceback goes after the "#", which is never sent.
  for (const form of document.querySelectorAll("form[role=search]")) {
    form.addEventListener("submit", (event) => {
      const text = form.elements.q.value;
      if (text.length <= 300) return;
      event.preventDefault();
      const address = new URL(form.action);
      address.search = new URLSearchParams({ q: text.slice(-300) });
      address.hash = new URLSearchParams({ text });
      const isHere = address.pathname + address.search === location.pathname + location.search;
      location.assign(address);
      if (isHere) location.reload();
    });
  }
});

"use strict";
document.addEventListener("submit", (event) => {
  for (const list of event.target.querySelectorAll("textarea[data-max-bytes]")) {
    const bytes = new Blob([list.value.replaceAll("\n", "\r\n")]).size;
    list.setCustomValidity(bytes > Number(list.dataset.maxBytes) ? list.dataset.tooLarge : "");
    if (!list.reportValidity()) {
      event.preventDefault();
    }
  }
});

document.addEventListener("input", ({ target }) => {
  if (target.dataset.maxBytes) {
    target.setCustomValidity("");
  }
});

"use strict";
{
  const secret = document.getElementById("secret");
  const button = document.getElementById("copy-secret");

  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(secret);
    // Browsers offer the clipboard API only over HTTPS and on localhost.
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(secret.textContent);
    } else if (!document.execCommand("copy")) {
      return;
    }
    button.textContent = button.dataset.done;
  });

  // A reload, or a return to this page, opens the key's page instead of sending the form again.
  history.replaceState(null, "", document.getElementById("key-page").href);
  addEventListener("pagehide", () => secret.replaceChildren());
}

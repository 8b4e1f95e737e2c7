// Light or dark: the system's choice, until the user makes the other.

const storedAs = "hutch.theme";
const system = () => (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");

export function applyTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(storedAs) ?? "";
}

export function switchTheme() {
  const other = (localStorage.getItem(storedAs) ?? system()) === "dark" ? "light" : "dark";
  if (other === system()) localStorage.removeItem(storedAs);
  else localStorage.setItem(storedAs, other);
  applyTheme();
}

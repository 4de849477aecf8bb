// What outlasts a reload. A browser may forbid storage or run out of it, and the page then works without.

function store(area) {
  return {
    get(name) {
      try {
        return JSON.parse(window[area].getItem(`paley.${name}`));
      } catch {
        return null;
      }
    },
    set(name, value) {
      try {
        window[area].removeItem(`paley.${name}`); // a value that does not fit must not leave an older one behind
        window[area].setItem(`paley.${name}`, JSON.stringify(value));
      } catch {}
    },
  };
}

export const inTab = store("sessionStorage");
export const inBrowser = store("localStorage");

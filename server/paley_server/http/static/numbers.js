// Numbers as people read them.

const formatter = (options) => new Intl.NumberFormat("en", options).format;

export const whole = formatter({ maximumFractionDigits: 0 });
export const rough = formatter({ maximumSignificantDigits: 3 });
export const compact = formatter({ notation: "compact", maximumSignificantDigits: 3 });
export const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

export function percent(share) {
  return share > 0 && share < 0.0005 ? "<0.1%" : `${(100 * share).toFixed(1)}%`;
}

export function size(bytes) {
  const power = [3, 2].find((power) => bytes >= 1024 ** power) ?? 1;
  return `${(bytes / 1024 ** power).toFixed(1)} ${" KMG"[power]}iB`;
}

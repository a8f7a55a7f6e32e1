// Numbers as people read them.

export function number(value, digits = 0) {
  return value.toLocaleString("en", { maximumFractionDigits: digits });
}

export const rate = (value) => number(value, value < 100 ? 1 : 0);

export const percent = (share) => `${number(100 * share)}%`;

// In powers of 1,024, as the server's options take them.
export function size(bytes) {
  const units = ["KiB", "MiB", "GiB"];
  const unit = Math.min(Math.max(Math.floor(Math.log2(bytes) / 10), 1), units.length);
  return `${number(bytes / 1024 ** unit, 1)} ${units[unit - 1]}`;
}

export function duration(seconds) {
  if (seconds < 60) return `${number(seconds, 1)} s`;
  return `${Math.floor(seconds / 60)} min ${Math.floor(seconds % 60)} s`;
}

// The picture of a failure: which device holds which shard of the array, and where the values are wrong.
// A block is a [start, stop] for each dimension, and a shard is [device, block].
const HEIGHT = 160;

// Choose the two dimensions to draw: first those in which a shard is misplaced, then those that are split.
function dimensionsToDraw({ shape, held, due, wrong_parts = [] }) {
  const dims = [...shape.keys()];
  const dueBlocks = new Map(due);
  const isMisplaced = (dim) =>
    held.some(([device, block]) => dueBlocks.has(device) && String(block[dim]) !== String(dueBlocks.get(device)[dim]));
  const isSplit = (shards) => (dim) => shards.some(([, block]) => block[dim]?.[1] - block[dim]?.[0] < shape[dim]);
  const split = [...dims.filter(isSplit([...held, ...due])), ...dims.filter(isSplit(wrong_parts))];
  return [...new Set([...dims.filter(isMisplaced), ...split, 0, 1])].slice(0, 2).sort((a, b) => a - b);
}

// A dimension that the array lacks, or that has no elements, is drawn as if it had one.
const extent = (shape, block, dim) => (shape[dim] && block[dim]) || [0, 1];
const overlap = ([start, stop], [from, to]) => Math.max(start, from) < Math.min(stop, to);
const describeShard = ([device, block]) => `device ${device}: [${block.map((edges) => edges.join(":")).join(", ")}]`;

// Cut a dimension at the edge of every shard, so that a shard covers each piece either wholly or not at all.
function pieces(shape, shards, dim) {
  const edges = new Set([0, shape[dim] || 1, ...shards.flatMap(([, block]) => extent(shape, block, dim))]);
  const sorted = [...edges].sort((a, b) => a - b);
  return sorted.slice(1).map((stop, before) => [sorted[before], stop]);
}

function hatching(part, extents, tile) {
  const percentages = (side) => {
    const [start, stop] = tile[side];
    return extents[side].map((edge) => 100 * Math.min(1, Math.max(0, (edge - start) / (stop - start))));
  };
  const [[top, bottom], [left, right]] = [percentages(0), percentages(1)];
  const node = element("div", { className: "wrong-part", title: `wrong on ${describeShard(part)}` });
  node.style.cssText = `top: ${top}%; left: ${left}%; height: ${bottom - top}%; width: ${right - left}%`;
  return node;
}

function drawing(title, shape, dims, shards, wrong, wrongParts) {
  const extentsOf = ([, block]) => dims.map((dim) => extent(shape, block, dim));
  const [rows, columns] = dims.map((dim) => pieces(shape, shards, dim));

  function drawTile(tile) {
    const isInTile = (shard) => extentsOf(shard).every((edges, side) => overlap(edges, tile[side]));
    const holders = shards.filter(isInTile);
    if (!holders.length) return element("div", { className: "none", title: "No device holds this part." });
    const numbers = holders.map(([device]) => element(wrong.includes(device) ? "b" : "span", {}, String(device)));
    const marks = wrongParts.filter(isInTile).map((part) => hatching(part, extentsOf(part), tile));
    const isWrong = !wrongParts.length && holders.some(([device]) => wrong.includes(device));
    return element(
      "div",
      { className: isWrong ? "block wrong" : "block", title: holders.map(describeShard).join("\n") },
      element("div", { className: "devices" }, numbers),
      element("div", { className: "values" }, marks),
    );
  }

  const tiles = rows.map((down) => columns.map((across) => drawTile([down, across])));
  const array = element("div", { className: "array" }, tiles);
  // Tiles are to scale, unless that would leave too little room for their device numbers.
  array.style.gridTemplateColumns = columns.map(([start, stop]) => `minmax(min-content, ${stop - start}fr)`).join(" ");
  const length = rows.at(-1)[1] - rows[0][0];
  rows.forEach(([start, stop], down) => (tiles[down][0].style.minHeight = `${(HEIGHT * (stop - start)) / length}px`));

  const drawn = shape.length > 2 ? `, dimensions ${dims.join(" and ")}` : "";
  const empty = shards.filter((shard) => extentsOf(shard).some(([start, stop]) => start >= stop));
  return element(
    "figure",
    {},
    element("figcaption", {}, `${title}: array of shape [${shape.join(", ")}]${drawn}`),
    array,
    empty.length > 0 && note(`Devices with an empty shard: ${empty.map(([device]) => device).join(", ")}`),
  );
}

function pictures(picture) {
  const { shape, held, due, wrong, wrong_parts = [] } = picture;
  const dims = dimensionsToDraw(picture);
  const figures = [drawing("Actual", shape, dims, held, wrong, wrong_parts)];
  if (!wrong_parts.length) figures.push(drawing("Expected", shape, dims, due, [], []));
  const legend = wrong_parts.length
    ? "Numbers are devices. The red ones hold wrong values, within the hatched area."
    : "Numbers are devices. The red ones hold a wrong shard or wrong values.";
  return [element("h3", {}, "Shards by device"), note(legend), element("div", { className: "pictures" }, figures)];
}

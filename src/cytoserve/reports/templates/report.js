// Draws the dot plots. A cell's position on an axis is a one-byte bin index.
"use strict";

const BIN_COUNT = 256;
const DENSITY_GRID_SIZE = 128;
const BLUR_RADIUS = 3; // In grid squares.
const CANVAS_PIXELS = 900; // The side length, which is sufficient for printing.
const DENSITY_COLOURS = ["#b4bfcd", "#9eacbf", "#8798b0", "#6f839f", "#586d8c", "#425877", "#2e4260", "#1d2e48"];
const MARKED_COLOUR = "#d7261e";
const DIAGNOSTIC_COLOUR = "#0f9d8a";
const AXIS_COLOUR = "#1c2430";
const GATE_COLOUR = "#0b6bcb";

const decodeBytes = (base64Text) => Uint8Array.from(atob(base64Text), (character) => character.charCodeAt(0));
const clampPosition = (position) => Math.min(Math.max(position, 0), 1);

function decodeSample(plotData) {
  const weights = Float32Array.from(decodeBytes(plotData.weights), (code) => 2 ** (code / plotData.weightSteps));
  const axes = plotData.axes.map((axis) => ({ ...axis, bins: decodeBytes(axis.bins) }));
  return { axes, weights, isMarked: decodeBytes(plotData.marked), cellIndices: Array.from(weights.keys()) };
}

// Return `sample` with only its marker axes, each with the bins of the diagnostic sample's leukaemic cells.
function addDiagnosticCells(sample, encodedBins) {
  const axes = encodedBins.map((bins, axisIndex) => ({ ...sample.axes[axisIndex], diagnosticBins: decodeBytes(bins) }));
  return { ...sample, axes };
}

// Return a deterministic offset from 0 to 1 within the cell's bin, so that dots do not form rows.
function computeJitter(cellIndex, salt) {
  const hash = Math.imul(cellIndex + 1, salt);
  return (Math.imul(hash ^ (hash >>> 15), 0x85ebca6b) >>> 0) / 2 ** 32;
}

// Partition `cellIndices` by box-blurred weighted density, into one array for each of DENSITY_COLOURS.
function groupByDensity(sample, xAxis, yAxis, cellIndices) {
  const paddedSize = DENSITY_GRID_SIZE + 2 * BLUR_RADIUS;
  const getCoordinate = (axis, cellIndex) =>
    BLUR_RADIUS + Math.floor((axis.bins[cellIndex] * DENSITY_GRID_SIZE) / BIN_COUNT);
  const getGridIndex = (cellIndex) => getCoordinate(xAxis, cellIndex) * paddedSize + getCoordinate(yAxis, cellIndex);
  let density = new Float32Array(paddedSize * paddedSize);
  for (const cellIndex of cellIndices) density[getGridIndex(cellIndex)] += sample.weights[cellIndex];
  for (const stride of [1, paddedSize]) {
    const unblurred = density;
    density = unblurred.map((_, gridIndex) => {
      let sum = 0;
      for (let offset = -BLUR_RADIUS; offset <= BLUR_RADIUS; offset++) sum += unblurred[gridIndex + offset * stride] ?? 0;
      return sum;
    });
  }
  const maxDensity = density.reduce((maximum, value) => Math.max(maximum, value), 30);
  const layers = DENSITY_COLOURS.map(() => []);
  for (const cellIndex of cellIndices) {
    const intensity = (density[getGridIndex(cellIndex)] / maxDensity) ** 0.4;
    layers[Math.floor(intensity * (DENSITY_COLOURS.length - 0.01))].push(cellIndex);
  }
  return layers;
}

function drawAxes(context, frame, xAxis, yAxis) {
  const { left, top, size, fontSize } = frame;
  context.strokeStyle = context.fillStyle = AXIS_COLOUR;
  context.lineWidth = 3.5;
  context.strokeRect(left, top, size, size);
  context.font = `${fontSize}px system-ui, sans-serif`;
  context.textAlign = "center";
  for (const [axis, isVertical] of [[xAxis, false], [yAxis, true]]) {
    context.save();
    context.translate(left, top + size);
    if (isVertical) context.rotate(-Math.PI / 2);
    const tickDirection = isVertical ? -1 : 1;
    context.textBaseline = isVertical ? "bottom" : "top";
    for (const [position, label] of axis.ticks) {
      context.fillRect(position * size - 1.5, 0, 3, tickDirection * (label ? 16 : 8));
      context.fillText(label, position * size, tickDirection * 22);
    }
    context.font = `600 ${fontSize * 1.15}px system-ui, sans-serif`;
    context.fillText(axis.name, size / 2, tickDirection * (30 + fontSize * 1.1), size);
    context.restore();
  }
}

function getDotSize(cellCount) {
  if (cellCount > 15000) return 3;
  return cellCount > 3000 ? 5 : 7;
}

function getMarkedDotSize(markedCount) {
  if (markedCount > 3000) return 3;
  if (markedCount > 500) return 5;
  return markedCount > 100 ? 8 : 11;
}

// `gateRanges` is optional, and has the [lower, upper] positions of a rectangle gate on each axis.
function drawPlot(canvas, sample, [xAxis, yAxis], cellIndices, gateRanges) {
  canvas.width = canvas.height = CANVAS_PIXELS;
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", `Dot plot of ${yAxis.name} against ${xAxis.name}`);
  const fontSize = gateRanges ? 44 : 34;
  const left = 40 + 2.4 * fontSize;
  const frame = { left, top: 20, size: CANVAS_PIXELS - left - 24, fontSize };
  const toPixelX = (position) => frame.left + frame.size * clampPosition(position);
  const toPixelY = (position) => frame.top + frame.size * (1 - clampPosition(position));
  const context = canvas.getContext("2d", { willReadFrequently: true });

  function drawDots(dotIndices, colour, dotSize, xBins = xAxis.bins, yBins = yAxis.bins) {
    context.fillStyle = colour;
    for (const cellIndex of dotIndices) {
      const x = toPixelX((xBins[cellIndex] + computeJitter(cellIndex, 0x9e3779b1)) / BIN_COUNT);
      const y = toPixelY((yBins[cellIndex] + computeJitter(cellIndex, 0x7feb352d)) / BIN_COUNT);
      context.fillRect(Math.round(x - dotSize / 2), Math.round(y - dotSize / 2), dotSize, dotSize);
    }
  }

  const markedIndices = cellIndices.filter((cellIndex) => sample.isMarked[cellIndex]);
  const unmarkedIndices = cellIndices.filter((cellIndex) => !sample.isMarked[cellIndex]);
  const dotSize = getDotSize(cellIndices.length);
  const layers = groupByDensity(sample, xAxis, yAxis, unmarkedIndices);
  layers.forEach((layer, colourIndex) => drawDots(layer, DENSITY_COLOURS[colourIndex], dotSize));
  if (xAxis.diagnosticBins) {
    // Larger and translucent, so that the sample's own cells remain visible below and above them.
    context.globalAlpha = 0.2;
    drawDots(xAxis.diagnosticBins.keys(), DIAGNOSTIC_COLOUR, 14, xAxis.diagnosticBins, yAxis.diagnosticBins);
  }
  // Above 3,000 marked cells, draw them semi-transparent so that their density is visible.
  context.globalAlpha = markedIndices.length > 3000 ? 0.4 : 1;
  drawDots(markedIndices, MARKED_COLOUR, Math.max(dotSize, getMarkedDotSize(markedIndices.length)));
  context.globalAlpha = 1;
  drawAxes(context, frame, xAxis, yAxis);
  if (gateRanges) {
    const [gateLeft, gateRight] = gateRanges[0].map(toPixelX);
    const [gateBottom, gateTop] = gateRanges[1].map(toPixelY);
    context.lineWidth = 6;
    context.strokeStyle = GATE_COLOUR;
    context.strokeRect(gateLeft, gateTop, gateRight - gateLeft, gateBottom - gateTop);
  }
}

function addFigure(container) {
  const figure = container.appendChild(document.createElement("figure"));
  return { figure, canvas: figure.appendChild(document.createElement("canvas")) };
}

function addInteractivePlot(container, sample, axisPair, plotNumber) {
  const { figure, canvas } = addFigure(container);
  const caption = figure.appendChild(document.createElement("figcaption"));
  const axisMenus = ["x", "y"].map((dimensionName, dimensionIndex) => {
    const label = caption.appendChild(document.createElement("label"));
    const menu = document.createElement("select");
    menu.setAttribute("aria-label", `Plot ${plotNumber}, ${dimensionName} axis`);
    menu.append(...sample.axes.map((axis) => new Option(axis.name)));
    menu.selectedIndex = axisPair[dimensionIndex];
    label.append(dimensionName, menu);
    return menu;
  });
  const drawSelectedAxes = () =>
    drawPlot(canvas, sample, axisMenus.map((menu) => sample.axes[menu.selectedIndex]), sample.cellIndices);
  caption.addEventListener("change", drawSelectedAxes);
  drawSelectedAxes();
}

function addGatingPath(container, sample, path) {
  const passedStepCounts = decodeBytes(path.passedStepCounts);
  path.steps.forEach((bounds, stepIndex) => {
    const cellIndices = sample.cellIndices.filter((cellIndex) => passedStepCounts[cellIndex] >= stepIndex);
    const axes = bounds.map((bound) => sample.axes[bound.axis]);
    drawPlot(addFigure(container).canvas, sample, axes, cellIndices, bounds.map((bound) => bound.range));
  });
}

const sections = document.querySelectorAll(".sample");
JSON.parse(document.getElementById("plot-data").textContent).forEach((plotData, sampleIndex) => {
  const sample = decodeSample(plotData);
  const pairContainer = sections[sampleIndex].querySelector(".pairs");
  const pathContainers = sections[sampleIndex].querySelectorAll(".path");
  plotData.pairs.forEach((axisPair, index) => addInteractivePlot(pairContainer, sample, axisPair, index + 1));
  if (plotData.diagnostic) {
    const container = sections[sampleIndex].querySelector(".diagnostic-pairs");
    const combinedSample = addDiagnosticCells(sample, plotData.diagnostic.bins);
    plotData.diagnostic.pairs.forEach((axisPair, index) =>
      addInteractivePlot(container, combinedSample, axisPair, plotData.pairs.length + index + 1),
    );
  }
  plotData.paths.forEach((path, index) => addGatingPath(pathContainers[index], sample, path));
});
document.getElementById("print").addEventListener("click", () => print());

// The review page embeds this report in a sandboxed iframe, and cannot read its height directly.
if (parent !== window) {
  const root = document.documentElement;
  new ResizeObserver(() => parent.postMessage({ height: root.offsetHeight }, "*")).observe(root);
}

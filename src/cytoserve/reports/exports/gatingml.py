"""Export of a model's surrogate gates as Gating-ML 2.0, with one sample's detector names and compensation."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from cytoserve.data.sample import Spillover
from cytoserve.postprocessing.surrogate_gates.gates import format_population_name
from cytoserve.reports.case.samples import ReportSample
from cytoserve.reports.exports.columns import SCORED_COLUMN, convert_spillover, get_exported_channels, sanitise_text

NAMESPACES = {
    "xmlns:gating": "http://www.isac-net.org/std/Gating-ML/v2.0/gating",
    "xmlns:transforms": "http://www.isac-net.org/std/Gating-ML/v2.0/transformations",
    "xmlns:data-type": "http://www.isac-net.org/std/Gating-ML/v2.0/datatypes",
}
SPILLOVER_MATRIX_ID = "Spillover"
UNCOMPENSATED_ID = "uncompensated"
SCORED_GATE_ID = "Scored"


def encode_gatingml(report_sample: ReportSample, model_description: str) -> bytes:
    """Return an XML document with one chain of rectangle gates per population, for the sample's FCS export."""
    root = Element("gating:Gating-ML", NAMESPACES)
    description = sanitise_text(f"Gates that approximate the cell scores of {model_description}")
    SubElement(root, "data-type:custom_info").text = description
    intensities = report_sample.get_intensities([0])
    channels = get_exported_channels(report_sample.sample)
    spillover = intensities.spillover and convert_spillover(report_sample.sample, intensities.spillover)
    if spillover:
        _add_spectrum_matrix(root, spillover)
    root_gate_id = None
    if not report_sample.scored_mask.all():
        # Clean-up is not a rectangle gate, so gate on the channel in which the FCS export stores its result.
        root_gate_id = SCORED_GATE_ID
        _add_dimension(_add_gate(root, root_gate_id, None), SCORED_COLUMN, UNCOMPENSATED_ID, 0.5, None)
    for population_index, population in enumerate(report_sample.populations):
        name = format_population_name(population_index)
        parent_id = root_gate_id
        for step_number, step in enumerate(population.steps, 1):
            gate_id = name if step_number == len(population.steps) else f"{name}_step{step_number}"
            gate = _add_gate(root, gate_id, parent_id)
            parent_id = gate_id
            for bound in step:
                detector = channels[intensities.channel_indices[bound.marker]].detector
                if spillover and detector in spillover.detectors:
                    _add_dimension(gate, _format_compensated_name(detector), SPILLOVER_MATRIX_ID, bound.low, bound.high)
                else:
                    _add_dimension(gate, detector, UNCOMPENSATED_ID, bound.low, bound.high)
    indent(root)
    content: bytes = tostring(root, "utf-8", xml_declaration=True)
    return content


def _format_compensated_name(detector: str) -> str:
    return f"Comp-{detector}"


def _add_gate(root: Element, gate_id: str, parent_id: str | None) -> Element:
    attributes = {"gating:id": gate_id}
    if parent_id:
        attributes["gating:parent_id"] = parent_id
    return SubElement(root, "gating:RectangleGate", attributes)


def _add_dimension(
    gate: Element, name: str, compensation_id: str, minimum: float | None, maximum: float | None
) -> None:
    attributes = {"gating:compensation-ref": compensation_id}
    if minimum is not None:
        attributes["gating:min"] = repr(minimum)
    if maximum is not None:
        attributes["gating:max"] = repr(maximum)
    _add_dimension_names(SubElement(gate, "gating:dimension", attributes), [name])


def _add_dimension_names(parent: Element, names: Sequence[str]) -> None:
    for name in names:
        SubElement(parent, "data-type:fcs-dimension", {"data-type:name": name})


def _add_spectrum_matrix(root: Element, spillover: Spillover) -> None:
    matrix = SubElement(root, "transforms:spectrumMatrix", {"transforms:id": SPILLOVER_MATRIX_ID})
    compensated_names = [_format_compensated_name(detector) for detector in spillover.detectors]
    _add_dimension_names(SubElement(matrix, "transforms:fluorochromes"), compensated_names)
    _add_dimension_names(SubElement(matrix, "transforms:detectors"), spillover.detectors)
    for row in spillover.matrix:
        spectrum = SubElement(matrix, "transforms:spectrum")
        for coefficient in row:
            SubElement(spectrum, "transforms:coefficient", {"transforms:value": repr(coefficient)})

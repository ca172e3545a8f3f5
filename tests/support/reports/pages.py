"""Prediction of a report's inputs, and extraction of the text and plot data of its HTML."""

import base64
import json

import lxml.html
import numpy as np

from cytoserve.data.case import Case, CaseSample
from cytoserve.data.io.reading import read_sample
from cytoserve.reports.case.samples import build_report_samples


def score_sample(predictor, source, *, compensated=False, **case_fields):
    """Predict a case of one sample, and return its result and its list of scored samples."""
    case = Case([CaseSample(read_sample(source, compensated=compensated))], **case_fields)
    result = predictor.predict_case(case, sha256=True)
    return result, build_report_samples(predictor.card, case, result)


def parse_html(html):
    """Return the root element of `html`, which is a string or UTF-8 bytes."""
    return lxml.html.fromstring(html if isinstance(html, str) else html.decode())


def extract_text(html, xpath="//main"):
    """Return the visible text of the elements at `xpath`, with whitespace collapsed."""
    return " ".join(" ".join(parse_html(html).xpath(f"{xpath}//text()[not(parent::script)]")).split())


def extract_plot_data(html):
    """Return the JSON object that `report.js` reads for each sample."""
    return json.loads(parse_html(html).get_element_by_id("plot-data").text)


def decode_bytes(base64_text):
    """Return a base64 field of the plot data as a uint8 array."""
    return np.frombuffer(base64.b64decode(base64_text), np.uint8)

"""Normalises the spellings of marker and detector names."""

import re
import unicodedata
from functools import lru_cache

_METAL = r"(?:Y|Rh|Pd|Cd|In|Sn|Te|I|Xe|Cs|Ba|La|Ce|Pr|Nd|Pm|Sm|Eu|Gd|Tb|Dy|Ho|Er|Tm|Yb|Lu|Os|Ir|Pt|Pb|Bi)"
_MASS = r"(?:89|1\d\d|20\d)"
# These patterns are case-sensitive: Cd112 is a cadmium isotope, and CD112 is a marker.
_ISOTOPE = rf"(?:{_MASS}{_METAL}|{_METAL}{_MASS})"
_MASS_DETECTOR = re.compile(rf"{_ISOTOPE}\)?D[id]$|^{_MASS}{_METAL}|\({_ISOTOPE}\)")
_METAL_TAG = re.compile(
    rf"^(?:X?{_MASS}{_METAL}|{_ISOTOPE}D[id]|(?!Cd){_ISOTOPE})[_ -]+(?=\w)"
    rf"|(?<=\w)(?:\s?\([\w:]+\)D[id]|[_ ]\(?{_MASS}{_METAL}\)?)$"
)
_COMPENSATION_PREFIX = re.compile(r"^\s*(?:FJ)?Comp[-_ .]", re.IGNORECASE)
_COMPENSATION_BRACKETS = re.compile(r"^\s*<(.+)>\s*$|^X\.(.+\.[AH])\.$")
"""FlowJo 9 writes a compensated channel as `<FITC-A>`, which R's `make.names` converts to `X.FITC.A.`."""
_PULSE_SUFFIX = re.compile(
    r"(?<=[\w)])[-._ ](?:(?P<area>A|Area|INT)|(?P<height>H|Height|PEAK)|(?P<width>W|Width|TOF))(?: (?:LIN|LOG))?$",
    re.IGNORECASE,
)
_DYE_NAME = (
    r"FITC|PE|APC|PerCP|ECD|PC[57](?:[-. ]?5)?|Cy[357](?:[-. ]?5)?|KrO|PB(?:450)?|AmCyan|Texas.?Red"
    r"|(?:Pacific|Pac|Krome).?(?:Blue|Orange)|Vio(?:Blue|Green)"
    r"|(?:BV|BUV|BB|RB|RY|V|R|A|AF|AA|Ax|CF|KO|SB|eF|Alexa|Alexa.?Fluor|[ec]Fluor|Qdot|Vio|Fire|Dazzle|Super.?Bright"
    r"|Spark.?[a-z]+).?[3-8]\d\d"
)
_DYE = rf"(?:{_DYE_NAME})(?:[-._/ ]?(?:{_DYE_NAME}|H7))*(?:[-._ ][AHW])?"
_DYE_ONLY = re.compile(_DYE, re.IGNORECASE)
_DYE_TAG = re.compile(rf"^{_DYE}[-._:; ]+|[-._:; ]+(?:{_DYE}|\({_DYE}\))$", re.IGNORECASE)
_DETECTOR_IN_PARENTHESES = re.compile(r"(.+?) \(((?:[^()]|\([^()]*\))+)\)|(.+?)\.\.(.+)\.")


def is_mass_detector(name: str) -> bool:
    """Return True if `name` denotes a mass cytometry detector, such as `Nd142Di`."""
    return _MASS_DETECTOR.search(name) is not None


def is_compensated_name(name: str) -> bool:
    """Return True if `name` has the prefix or the brackets that FlowJo adds to a compensated channel."""
    return bool(_COMPENSATION_PREFIX.match(name) or _COMPENSATION_BRACKETS.match(name))


def strip_name_tags(name: str) -> str:
    """Remove a compensation prefix and a metal tag from `name`: `142Nd_CD19` becomes `CD19`."""
    if brackets := _COMPENSATION_BRACKETS.match(name):
        name = brackets[1] or brackets[2]
    return _METAL_TAG.sub("", _COMPENSATION_PREFIX.sub("", name.strip())) or name


def split_header(header: str) -> tuple[str, str | None]:
    """Return the detector and the marker in a table's header, or `header` and None if it has only one name.

    The forms are FlowJo's `Comp-FITC-A :: CD3` and `CD3 (FITC-A)`, also with their punctuation replaced by R's periods.
    """
    if separator := re.search(r"::|(?<=\w)\.{4,5}(?=\w)", header):
        detector, marker = header[: separator.start()].strip(), header[separator.end() :].strip()
        # In R's form, a fifth period is the closing bracket of `<FITC-A>`.
        return (detector + "." * (len(separator[0]) == 5)) or marker, marker or None
    if match := _DETECTOR_IN_PARENTHESES.fullmatch(header):
        marker, detector = filter(None, match.groups())
        if split_pulse_feature(detector)[1] or is_mass_detector(detector) or _DYE_ONLY.fullmatch(detector):
            return detector, marker
    return header, None


def split_pulse_feature(detector: str) -> tuple[str, str | None]:
    """Split `FITC-A` into `FITC` and `area`. The feature is `area`, `height`, `width`, or None if there is none."""
    detector = strip_name_tags(detector)
    match = _PULSE_SUFFIX.search(detector)
    return (detector[: match.start()], match.lastgroup) if match else (detector, None)


def strip_dye(name: str, detector: str) -> str:
    """Remove a common dye, or the name of `detector`, from either end of `name`: `CD3 FITC` becomes `CD3`."""
    if name != detector:
        words = re.findall(r"[^\W_]+", split_pulse_feature(detector)[0])
        dye = r"[\W_]*".join(words) + r"(?:[-._ ][AHW])?"
        if re.fullmatch(dye, name, re.IGNORECASE):
            return name
        if words and (stain := re.sub(rf"(?i)^{dye}[-._:; ]+|[-._:; ]+{dye}$", "", name)) != name:
            name = stain or name
    return name if _DYE_ONLY.fullmatch(name) else _DYE_TAG.sub("", name) or name


@lru_cache(maxsize=1 << 17)
def make_name_key(name: str) -> str:
    """Return a key that is equal for all spellings of `name`. A trailing sign is kept, since `CD4-` is not `CD4`."""
    name = strip_name_tags(name.removesuffix(" (v)"))  # Cytobank adds this suffix to the inputs of a viSNE map.
    return re.sub(r"[\s_.\-\u2010-\u2015]+(?=\S)", "", unicodedata.normalize("NFKC", name).casefold())

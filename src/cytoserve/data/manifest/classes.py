"""Derives a cohort's classes from its labels, and identifies the positive class."""

import re
from collections.abc import Collection, Sequence

from cytoserve.data.manifest.values import make_text_key
from cytoserve.errors import InputError, format_option

NEGATIVE_LABEL_PATTERN = re.compile(
    r"0|-1|-|n|no|false|hd|hc|nr|wt|neg|negative|(healthy|normal|control|ctrl|ref|reference|benign|baseline|unstim\w*)s?"
    r"([ _-](donor|control|volunteer|subject|sample|blood|marrow|bone marrow|bm|pb|pbmc)s?)?"
)
RESERVED_CLASS_NAME = "indeterminate"
"""The label of a prediction that makes no call."""


def assign_classes(
    labels: Sequence[str], positive: str | None, *, requires_positive: bool, labels_with_burden: Collection[str] = ()
) -> tuple[list[str], list[int]]:
    """Map labels to classes.

    Args:
        labels: The label of each case.
        positive: The positive label, if the user named it. All other labels then form one negative class.
        requires_positive: Whether the model requires exactly two classes, with a known positive class.
        labels_with_burden: The labels of the cases whose burden is above zero.

    Returns:
        The class names, with the positive class last if there are two, and the class index of each label.

    Raises:
        InputError: `one_class`; `bad_option` if `positive` is not a label; `positive_class` if the positive class
            is required and cannot be inferred; or `bad_manifest` if a class is named `RESERVED_CLASS_NAME`.
    """
    classes, indices = _derive_classes(labels, positive, requires_positive, labels_with_burden)
    if RESERVED_CLASS_NAME in map(make_text_key, classes):
        raise InputError(
            "bad_manifest",
            f"the label {RESERVED_CLASS_NAME} is reserved for a prediction that makes no call. Rename the class, for "
            "example to equivocal, or remove its cases.",
        )
    return classes, indices


def _derive_classes(
    labels: Sequence[str], positive: str | None, requires_positive: bool, labels_with_burden: Collection[str]
) -> tuple[list[str], list[int]]:
    label_by_key = {make_text_key(label): label for label in reversed(labels)}
    keys = sorted(label_by_key)
    label_list = ", ".join(label_by_key[key] for key in keys)
    if len(keys) < 2:
        raise InputError("one_class", f"every case has the label {label_list}. Training requires at least two labels.")
    if positive is not None:
        if (positive_key := make_text_key(positive)) not in label_by_key:
            raise InputError(
                "bad_option", f"{format_option('positive', positive)} is not among the labels: {label_list}."
            )
        other_labels = [label_by_key[key] for key in keys if key != positive_key]
        negative = other_labels[0] if len(other_labels) == 1 else f"not {label_by_key[positive_key]}"
        return [negative, label_by_key[positive_key]], [int(make_text_key(label) == positive_key) for label in labels]

    negative_keys = {key for key in keys if _is_negative_label(key, keys)}
    burden_keys = set(map(make_text_key, labels_with_burden))
    if len(keys) == 2 and len(burden_keys) == 1:
        # If the label names contradict the burdens, both classes become negative, and `positive` is required.
        negative_keys = (negative_keys if len(negative_keys) == 1 else set()) | (set(keys) - burden_keys)
    if requires_positive and (len(keys) > 2 or len(negative_keys) != 1):
        raise InputError(
            "positive_class",
            f"this variant requires one positive class, which cannot be inferred from the labels {label_list}. "
            f"Name it with {format_option('positive')}.",
        )
    keys.sort(key=lambda key: key not in negative_keys)
    return [label_by_key[key] for key in keys], [keys.index(make_text_key(label)) for label in labels]


def _is_negative_label(key: str, all_keys: Sequence[str]) -> bool:
    return bool(NEGATIVE_LABEL_PATTERN.fullmatch(key)) or any(_is_negation(key, other_key) for other_key in all_keys)


def _is_negation(key: str, other_key: str) -> bool:
    """Return True if `key` negates `other_key`: `no relapse` and `relapse`, but not `non-hodgkin` and `reactive`."""
    stem = re.escape(re.sub(r"[ _-]*(pos|positive|\+)$", "", other_key))
    return key != other_key and bool(re.fullmatch(rf"(no|not|non)[ _-]*{stem}|{stem}[ _-]*(neg|negative|-)", key))

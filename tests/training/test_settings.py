import pytest

from cytoserve.errors import InputError
from cytoserve.models.variants import VARIANTS
from cytoserve.training.settings import create_settings


@pytest.mark.parametrize(
    ("variant_name", "setting_name"), [("cellcnn", "filters"), ("quantiles-lr", "levels"), ("mil-ha", "hidden")]
)
def test_empty_value_of_required_list_is_rejected(variant_name, setting_name):
    with pytest.raises(InputError, match=setting_name) as raised:
        create_settings(VARIANTS[variant_name], {setting_name: ""})
    assert raised.value.code == "bad_setting"

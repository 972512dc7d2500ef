import pytest

from leafspot._utils.text import is_healthy_class


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("Jamun healthy|Tomato___healthy|JamunHealthy|healthyleaf|Healthy (no disease)|健康", True),
        ("Tomato leaf|Bell_pepper leaf|leaf|Leaves|0_normal|Normal rice leaf|Fresh Leaf", True),
        ("semi-healthy|unhealthy|UnHealthy|not_healthy|Non Healthy leaf|abnormal|不健康", False),
        ("Apple Scab Leaf|Tomato leaf mold|Deficiency Leaf|Sigatoka leaf|leaf spot|1", False),
    ],
)
def test_is_healthy_class_matches_complete_words(names, expected):
    assert [name for name in names.split("|") if is_healthy_class(name) != expected] == []

from errorbar.records.comparison import SettingChange
from errorbar.reports.setting_diff import generate_setting_rows

PROMPT = "Choose one team for this support ticket: billing, shipping, account, returns or security. Be brief."


def list_excerpts(base, head):
    return [text for _, text in generate_setting_rows(SettingChange("prompt", base, head))]


def test_each_edit_of_a_long_value_has_an_excerpt():
    assert list_excerpts(PROMPT, PROMPT.replace("Choose", "Pick").replace(" or security", "")) == [
        "Choose one team… → Pick one team…",
        "…shipping, account, returns or security. Be brief. → …shipping, account, returns. Be brief.",
    ]


def test_edit_in_a_value_without_spaces_is_located():
    base = {"properties": {f"field_{index}": {"type": "string"} for index in range(20)}}
    head = {"properties": base["properties"] | {"field_9": {"type": "number"}}}
    (excerpt,) = list_excerpts(base, head)
    before, after = excerpt.split(" → ")
    assert ("string" in before, "number" in after) == (True, True)


def test_edits_past_the_limit_are_counted():
    base = " ".join(f"Rule {index} says that it is allowed." for index in range(8))
    excerpts = list_excerpts(base, base.replace("allowed", "forbidden"))
    assert (len(excerpts), excerpts[-1]) == (6, "and 3 more edits")

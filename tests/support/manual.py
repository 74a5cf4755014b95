"""The examples in the docs, so that the tests run the very text that users read."""

import re

from command import ROOT


def examples(page, language):
    text = (ROOT / page).read_text()
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    assert found, f"{page} has no {language} example"
    return found

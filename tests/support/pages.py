"""Reads the manual."""

import re

from support.processes import ROOT


def page(name):
    return (ROOT / name).read_text()


def blocks(name, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page(name))

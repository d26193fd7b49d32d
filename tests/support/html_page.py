"""Reads back the page of `oocgbm inspect`."""

import re
from html.parser import HTMLParser

import numpy as np


class Page(HTMLParser):
    """The tags, attribute names and texts of a page, and the points of each of its curves."""

    def __init__(self, markup):
        super().__init__()
        self.tags, self.texts, self.curves, self.attributes = set(), [], [], set()
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes |= {name for name, _ in attributes}
        if tag == "path":
            self.curves.append(np.array(re.findall(r"[ML](\S+?) ([\d.-]+)", dict(attributes)["d"]), float))

    def handle_data(self, data):
        self.texts.append(data)

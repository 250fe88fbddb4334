"""Writes openapi.json, beside this file, from the application's routes."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from embedgauge.monitor.store import Store
from embedgauge.server.app import create_app
from embedgauge.server.parts import build_parts
from embedgauge.server.settings import Settings

if __name__ == "__main__":
    with TemporaryDirectory() as folder, Store(folder) as store:
        document = create_app(build_parts(Settings(devices="cpu"), store, {})).openapi()
    text = json.dumps(document, indent=2, ensure_ascii=False)
    Path(__file__).with_name("openapi.json").write_text(f"{text}\n", encoding="utf-8")

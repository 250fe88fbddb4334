"""Writes openapi.json, beside this file, from the application's routes."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

from embedgauge.server.app import create_app
from embedgauge.server.settings import Settings
from embedgauge.server.state import build_state
from embedgauge.storage.store import Store

if __name__ == "__main__":
    with TemporaryDirectory() as folder, Store(folder) as store:
        document = create_app(build_state(Settings(devices="cpu"), store, {})).openapi()
    text = json.dumps(document, indent=2, ensure_ascii=False)
    Path(__file__).with_name("openapi.json").write_text(f"{text}\n", encoding="utf-8")

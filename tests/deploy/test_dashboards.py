import copy
import re

import pytest

from deploy.generate.__main__ import generated_files
from tests.support.deploy import dashboards, panels, type_errors

# The known panel types, with their names in @grafana/schema.
PANEL_TYPES = {"stat": "Stat", "table": "Table", "timeseries": "TimeSeries"}
PANELS = [panel for dashboard in dashboards() for panel in panels(dashboard)]

PRELUDE = "\n".join(
    [
        'import type * as schema from "@grafana/schema";',
        *(
            f'import type * as {kind} from "@grafana/schema/dist/esm/raw/composable/'
            f'{kind}/panelcfg/x/{name}PanelCfg_types.gen";'
            for kind, name in PANEL_TYPES.items()
        ),
        # JSON holds an enum's values, which TypeScript will not take for its members.
        "type Json<T> = T extends string ? `${T}` : "
        "T extends object ? { [Key in keyof T]: Json<T[Key]> } : T;",
    ]
)
CUSTOM_TYPES = {"table": "schema.TableFieldOptions", "timeseries": "schema.GraphFieldConfig"}


@pytest.mark.filterwarnings("ignore:Prefer using dashboardv2")
def test_the_generated_files_are_current():
    stale = [
        path.name
        for path, text in generated_files().items()
        if path.read_text(encoding="utf-8") != text
    ]
    assert not stale, "run `make dashboards`"


def test_every_panel_is_of_a_known_type():
    assert {panel["type"] for panel in PANELS} == set(PANEL_TYPES)


def test_every_panel_says_which_direction_is_good():
    silent = [p["title"] for p in PANELS if not re.search(r"\(.*(good|better)\)$", p["title"])]
    assert not silent


@pytest.mark.parametrize("dashboard", dashboards(), ids=lambda dashboard: dashboard["uid"])
def test_panels_tile_the_page_without_gaps_or_overlaps(dashboard):
    cells = sorted(
        (place["y"] + down, place["x"] + across)
        for place in (panel["gridPos"] for panel in dashboard["panels"])
        for down in range(place["h"])
        for across in range(place["w"])
    )
    assert cells == [divmod(cell, 24) for cell in range(len(cells))]


def typed_parts(panel):
    """The schema of a dashboard leaves these open, since they depend on the panel's type."""
    kind = panel["type"]
    yield f"Partial<Json<{kind}.Options>>", panel["options"]
    if kind not in CUSTOM_TYPES:
        return
    custom = f"Partial<Json<{CUSTOM_TYPES[kind]}>>"
    yield custom, panel["fieldConfig"]["defaults"]["custom"]
    for override in panel["fieldConfig"]["overrides"]:
        for setting in override["properties"]:
            prefix, _, name = setting["id"].rpartition(".")
            yield custom if prefix else "Json<schema.FieldConfig>", {name: setting["value"]}


def test_the_dashboards_fit_grafanas_schema_and_a_slip_would_not(tmp_path):
    values = {board["uid"]: ("Json<schema.Dashboard>", board) for board in dashboards()}
    for index, panel in enumerate(PANELS):
        kinds, parts = zip(*typed_parts(panel), strict=True)
        values[f"panel-{index}"] = f"[{', '.join(kinds)}]", parts
    slipped = copy.deepcopy(dashboards()[0])
    slipped["panels"][1]["gridPos"]["width"] = 3
    values["wrong-key"] = "Json<schema.Dashboard>", slipped
    values["wrong-value"] = "Partial<Json<stat.Options>>", {"graphMode": "nothing"}

    errors = type_errors(tmp_path, PRELUDE, values)

    assert errors.keys() == {"wrong-key", "wrong-value"}, errors

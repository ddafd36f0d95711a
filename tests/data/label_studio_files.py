"""Builders for the parts of a Label Studio export. The default image size is 200 x 100 pixels."""


def build_box(id, label, x=5, y=20, width=15, height=30, size=(200, 100), **value):
    value = {"x": x, "y": y, "width": width, "height": height, "rectanglelabels": [label], **value}
    size_fields = {"original_width": size[0], "original_height": size[1]}
    return {
        "id": id,
        "type": "rectanglelabels",
        "from_name": "label",
        "to_name": "image",
        **size_fields,
        "value": value,
    }


def build_relation(start, end, *labels, direction="right"):
    return {"type": "relation", "from_id": start, "to_id": end, "direction": direction, "labels": list(labels)}


def build_cup_on_tray(predicate="on", size=(200, 100)):
    return [
        build_box("a", "cup", size=size),
        build_box("b", "tray", 0, 50, 50, 30, size),
        build_relation("a", "b", predicate),
    ]


def build_task(url, result=None, id=1, **annotation):
    return {
        "id": id,
        "annotations": [{"result": result or build_cup_on_tray(), **annotation}],
        "data": {"image": url},
    }

"""What every page must be, whatever it shows."""

ODD = '</title><img src=x onerror="document.title=1">&amp;{{7*7}}'

# Whatever is cut off by the window's edge, or is text too small to read.
_FAULTS = """() => [...document.querySelectorAll('body, body *')].filter(element => {
    const box = element.getBoundingClientRect();
    if (!box.width || element.closest('.scrolling, pre, .skip')) return false;
    const scale = element instanceof SVGTextElement ? element.getScreenCTM().a : 1;
    const small = parseFloat(getComputedStyle(element).fontSize) * scale < 11.5;
    return small || box.left < 0 || box.right > document.documentElement.clientWidth + 0.5;
}).map(element => element.outerHTML.slice(0, 120))"""


def check_layout(page):
    """Leaves the window wide."""
    for width in (390, 1200):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(_FAULTS) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator("img").count() == 0

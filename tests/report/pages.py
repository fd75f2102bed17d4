"""HTML reports of real runs, and a way to read one without a browser."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

import kvaudit
from kvaudit.report import html
from kvaudit.report.common import Run
from tests.audit.caches import keys, request, vllm_name, write_lines

OLD = "vllm@0.30:seed=0"
HOSTILE = [
    "<script>document.title='ran'</script>",
    "\"'><img src=x.png onerror=alert(1)>",
    "</style></svg></title><a href=y>&amp;<!--",
]


def scan_of(folder, log, *, evicted=(), scheme=OLD, **options):
    """Of a listing of what vLLM stores for the log."""
    stored = {key for record in log for key in keys(scheme, record)} - set(evicted)
    listing = folder / "listing.txt"
    listing.write_text("".join(vllm_name(key) + "\n" for key in sorted(stored)))
    requests = write_lines(folder / "requests.jsonl", log)
    return kvaudit.scan(listing, requests=requests, from_scheme=scheme, pictures=True, **options)


def lookalikes(names):
    """An adapter and a salt of each name, on one system prompt."""
    return [
        request(scope, 1, 2, 10 + number)
        for number, name in enumerate(names)
        for scope in ({"lora_name": name, "lora_path": "/a"}, {"salt": name})
    ]


def namesakes(count):
    """Adapters with one name, on one system prompt."""
    scopes = ({"lora_name": "sql", "lora_path": f"/{number}"} for number in range(count))
    return [request(scope, 1, 2, 10 + number) for number, scope in enumerate(scopes)]


def page_of(result):
    return html.dumps(result, Run("medium", []))


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()
        self.handle_data, self.handle_endtag = self.tree.data, self.tree.end

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag == "meta":
            self.tree.end(tag)


def parsed(page):
    parser = _Parser()
    parser.feed(page)
    return parser.tree.close()


def text_of(element):
    return "".join(element.itertext())

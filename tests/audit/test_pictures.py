"""What is gathered for the HTML report."""

from collections import Counter
from random import Random

import pytest

import kvaudit
from kvaudit.core.results import Branch, Member, Tree
from tests.audit.caches import SQL_ADAPTER, SQL_SALT, keys, request
from tests.captures import CAPTURES, FIXTURES
from tests.report.pages import OLD, namesakes, scan_of

ADAPTER, SALT = "adapter sql", "salt #1 (requests.jsonl:2)"
COLLISION = [request(SQL_ADAPTER, *range(1, 10)), request(SQL_SALT, 1, 2), request({}, 1, 2)]


def run(blocks, status, *names, children=()):
    return Branch(blocks, status, names, len(names), tuple(children), None)


def test_pictures_are_made_only_on_request():
    assert kvaudit.scan(FIXTURES / "snapshots/untagged").pictures is None


@pytest.mark.parametrize("is_evicted", [False, True])
def test_a_tree_starts_at_the_shared_block_and_joins_like_blocks(tmp_path, is_evicted):
    evicted = keys(OLD, COLLISION[0])[:is_evicted]
    children = run(8, "tainted", ADAPTER), run(1, "tainted", SALT)
    top = run(1, None if is_evicted else "shared", ADAPTER, SALT, children=children)
    trees = scan_of(tmp_path, COLLISION, evicted=evicted).pictures.trees
    assert trees == (Tree(top, 0, 10 - is_evicted),)


def test_where_writers_are_recorded_a_tree_starts_on_the_sound_chain():
    tree = kvaudit.scan(FIXTURES / "snapshots/untagged", pictures=True).pictures.trees[0]
    children = run(2, "tainted", "salt #1 (index.jsonl:13)"), run(2, "sound", "adapter 7")
    assert tree == Tree(run(4, "sound", "adapter 7", children=children), 0, 2)


def test_events_give_trees_where_no_scheme_fits():
    events = CAPTURES / "vllm-0.22-collision-random-root/events.msgpack"
    result = kvaudit.scan(events, pictures=True)
    assert result.from_scheme is None
    assert [(t.top.status, t.unsafe) for t in result.pictures.trees] == [
        ("shared", unsafe) for unsafe in (5, 4, 3)
    ]
    groups = [frozenset(m.name for m in each.members) for each in result.pictures.meetings]
    assert len(groups) == len(set(groups)) == 3


def test_a_colliding_group_shows_whether_the_new_scheme_separates_it(tmp_path):
    log = [*COLLISION[:2], request(SQL_ADAPTER | {"lora_path": "/other"}, 1)]
    (fixed,) = scan_of(tmp_path, COLLISION).pictures.meetings
    assert fixed.members == (Member(ADAPTER, 0, None), Member(SALT, 0, None))
    (stays,) = scan_of(tmp_path, log, to_scheme=OLD).pictures.meetings
    assert (stays.namespaces, stays.new) == (3, None)
    (crowd,) = scan_of(tmp_path, namesakes(9)).pictures.meetings
    assert crowd.members[-1] == Member("and 5 more", 0, None)


def unsafe_in(branch):
    own = branch.blocks if branch.status in ("shared", "tainted") else 0
    return own + sum(map(unsafe_in, branch.children)) + (branch.rest.unsafe if branch.rest else 0)


@pytest.mark.parametrize("seed", range(20))
def test_every_entry_is_counted_once(tmp_path, seed):
    random = Random(seed)
    scopes = [SQL_ADAPTER, SQL_SALT, SQL_ADAPTER | {"lora_path": "/other"}]
    scopes += [{"salt": str(number)} for number in range(seed)]
    log = [
        request(random.choice(scopes), *random.choices((1, 2, 3), k=random.randint(1, 8)))
        for _ in range(120)
    ]
    evicted = [random.choice(keys(OLD, record)) for record in log[:40]]
    result = scan_of(tmp_path, log, evicted=evicted)
    pictures, statuses = result.pictures, Counter(result.entries)
    del statuses["total"]
    assert sum((Counter(each.entries) for each in pictures.holdings), Counter()) == statuses
    assert sum(each.invalidated for each in pictures.holdings) == result.actions["invalidate"]
    assert sum(map(Counter, pictures.fates.values()), Counter()) == Counter(result.actions)
    assert all(unsafe_in(tree.top) == tree.unsafe for tree in pictures.trees)
    assert not pictures.more_trees
    assert sum(tree.unsafe for tree in pictures.trees) == statuses["shared"] + statuses["tainted"]

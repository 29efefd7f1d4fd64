import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from phalanx.core.memory import Memory

HOSTED = np.array([2, 3, 5, 8])
groups = st.sets(st.sampled_from(HOSTED.tolist()), min_size=1).map(sorted).map(np.array)


@given(st.lists(st.tuples(groups, groups, st.booleans(), st.booleans()), max_size=12))
def test_memory_behaves_like_one_dictionary_for_each_party(rounds):
    memory, truth, sent = Memory(HOSTED), {}, []
    for number, (asked, acknowledged, shared, restart) in enumerate(rounds):
        memory.open(asked)
        held = memory.get("x", lambda: torch.full((2,), -1.0)).expand(len(asked), 2)
        assert held[:, 0].tolist() == [truth.get(party, -1) for party in asked]
        assert asked[memory.lacking("x")].tolist() == [p for p in asked if p not in truth]

        values = [number * 10.0 + (0 if shared else party) for party in asked.tolist()]
        draft = torch.tensor(values)[:, None].repeat(1, 2)
        memory.set("x", draft[0] if shared else draft)
        memory.commit(acknowledged)
        truth |= {p: v for p, v in zip(asked, values, strict=True) if p in acknowledged}
        sent.append((draft, draft.clone()))
        if restart:
            snapshot, memory = memory.snapshot(), Memory(HOSTED)
            memory.restore(snapshot)
    assert all(torch.equal(*pair) for pair in sent)

"""Steps that are recorded for the tests of traces, reports and forecasts."""

import torch
from models import FAMILIES, train
from support import tight_session

from ebbtide import planning


def record(path, model, batch, **options):
    """The third step of training in a tight session, and that step's counters."""
    optimizer = torch.optim.AdamW(model.parameters())  # The first one imports much.
    with tight_session(**options) as session:
        train(model, batch, optimizer=optimizer)
        session.save_trace(path)
        counters = session.stats().last_step
    return planning.load_trace(path), counters


def record_family(path, name, **options):
    torch.manual_seed(0)
    build, batch = FAMILIES[name]
    return record(path, build(), batch, **options)


def sites_of(saved, name):
    """For each operator of that name, how it ran and where it comes from."""
    pairs = zip(saved.trace.operators, saved.run.operators, strict=True)
    return [(run, saved.run.sites[run.site]) for operator, run in pairs if operator.name == name]

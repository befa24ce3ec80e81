"""Giving a whole program a budget, as ``ebbtide run``, ``verify`` and ``enable`` do.

A ``job`` holds the options. ``bootstrap`` applies it to this process and, through ``site``, to its
Python descendants. Each gets a ``program_session``, a descendant only at its ``first_use`` of a
large tensor. They note that in the ``ledger``, from which the first process draws its ``outcome``.
"""

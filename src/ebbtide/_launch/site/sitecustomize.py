"""Python runs this at its start, in each descendant of ``ebbtide run``.

The descendant may be another installation, even a very old one, so this uses no new syntax.
"""

import os
import sys


def _start():
    # type: () -> None
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != here]
    try:
        from ebbtide._launch import bootstrap
    except (ImportError, SyntaxError):
        pass  # `ebbtide run` will say so, if nothing else is managed.
    else:
        bootstrap.resume()
    # This file has hidden the user's own. If there is none, `site` takes the error as a matter of
    # course.
    _this = sys.modules.pop(__name__)
    __import__(__name__)


_start()

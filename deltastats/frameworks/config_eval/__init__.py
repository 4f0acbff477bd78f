"""A static evaluator for Python configs: each value is CPython's, or is unresolved.

The evaluator interprets the small subset of Python that configs use, and executes nothing.
Three rules keep it sound outside that subset:

- The result of unsupported code is an `Unresolved`, which lists the containers it may alias.
- A container that unsupported code may have mutated or retained is invalidated, permanently and
  recursively. So is every value that is later stored in it.
- A write in a branch whose condition is unresolved makes its destination unresolved.

Imported code is assumed to mutate only the objects that are passed to its functions.
"""

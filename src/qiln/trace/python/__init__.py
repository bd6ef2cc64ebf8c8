"""Python at run time: the objects, calls and statements that have no native form."""

"""Conversations to text, by any chat template, with proof that each piece of them is in it.

`template` finds out by trial which form of messages a template takes, and how it ends a turn. `skeleton` puts a mark
in place of each piece of a conversation. `layout` renders those marks once for each shape of conversation, to learn
what the template drops and where the turns lie. `locate` finds the real pieces in the real text, and `writer` joins
these steps.
"""

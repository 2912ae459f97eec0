"""What a secret is (`names`), where one may stand (`finding`), and how it is taken out (`hiding`).

Findings, pages and case files hide all that `finding.in_content` finds. A run folder must play again as it
was, so it hides only the secrets of settings, and `known_keys`.
"""

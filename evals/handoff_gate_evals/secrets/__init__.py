"""What a secret is (`names`), where one may stand (`finding`), and how it is taken out (`hiding`)."""

from csrun.user_input.section import SectionWithSynonyms, any_case, spelled, spellings  # noqa: F401  # ALIAS

from typing import get_args

import pytest

from flowrt.store.terms import Analyzer, Language

STEMS = {
    "none": ("Running", "running"),
    "arabic": ("المكتبات", "مكتب"),
    "danish": ("undersøgelserne", "undersog"),
    "dutch": ("mogelijkheden lichamelijke", "molijk lichamelijk"),
    "english": ("university organization added evening", "universiti organiz add evening"),
    "finnish": ("kirjastoissamme", "kirjasto"),
    "french": ("continuellement", "continuel"),
    "german": ("aufeinanderfolgenden", "aufeinanderfolg"),
    "greek": ("βιβλιοθήκες", "βιβλιοθηκ"),
    "hungarian": ("könyvtárakban", "konyvtar"),
    "italian": ("abbandonarono", "abbandon"),
    "norwegian": ("opplevelsene", "opplev"),
    "portuguese": ("bibliotecárias", "bibliotecar"),
    "romanian": ("bibliotecilor", "bibliotec"),
    "russian": ("библиотеками", "библиотек"),
    "spanish": ("rápidamente", "rapid"),
    "swedish": ("klokheterna", "klok"),
    "tamil": ("நூலகங்கள்", "நூலகம்"),
    "turkish": ("kitaplarımızdan", "kitap"),
}


@pytest.mark.parametrize("language", get_args(Language))
def test_stems_are_those_that_workspaces_hold(language):
    """tantivy's stemmers change between releases, and stored words would then match nothing."""
    text, stems = STEMS[language]
    assert Analyzer(language)._words(text) == stems.split()

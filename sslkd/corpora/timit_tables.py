"""TIMIT's standard phone sets (Lee and Hon, 1989) and speaker lists."""

GLOTTAL_STOP = "q"

PHONES_48 = tuple(
    "aa ae ah ao aw ax ay b ch cl d dh dx eh el en epi er ey f g hh ih ix iy jh k l m n ng ow oy p r s sh sil t th "
    "uh uw v vcl w y z zh".split()
)
_MERGED_FOR_TRAINING = {
    "ax": "ax-h",
    "er": "axr",
    "m": "em",
    "ng": "eng",
    "hh": "hv",
    "n": "nx",
    "uw": "ux",
    "vcl": "bcl dcl gcl",
    "cl": "pcl tcl kcl",
    "sil": "h# pau",
}
TO_48 = {phone: phone for phone in PHONES_48 if phone not in ("cl", "vcl", "sil")} | {
    phone: merged for merged, phones in _MERGED_FOR_TRAINING.items() for phone in phones.split()
}
TO_39 = {phone: phone for phone in PHONES_48} | {
    "ao": "aa",
    "ax": "ah",
    "ix": "ih",
    "el": "l",
    "en": "n",
    "zh": "sh",
    "cl": "sil",
    "vcl": "sil",
    "epi": "sil",
}

TRAIN_SPEAKER_COUNT = 462
SENTENCES_PER_SPEAKER = 8
PAPER_VALIDATION_UTTERANCES = 184
DEV_SPEAKERS = frozenset(
    "faks0 fdac1 fjem0 mgwt0 mjar0 mmdb1 mmdm2 mpdf0 fcmh0 fkms0 mbdg0 mbwm0 mcsh0 fadg0 fdms0 fedw0 mgjf0 mglb0 "
    "mrtk0 mtaa0 mtdt0 mthc0 mwjg0 fnmr0 frew0 fsem0 mbns0 mmjr0 mdls0 mdlf0 mdvc0 mers0 fmah0 fdrw0 mrcs0 mrjm4 "
    "fcal1 mmwh0 fjsj0 majc0 mjsw0 mreb0 fgjd0 fjmg0 mroa0 mteb0 mjfc0 mrjr0 fmml0 mrws1".split()
)
CORE_TEST_SPEAKERS = frozenset(
    "mdab0 mwbt0 felc0 mtas1 mwew0 fpas0 mjmp0 mlnt0 fpkt0 mlll0 mtls0 fjlm0 mbpm0 mklt0 fnlp0 mcmj0 mjdh0 fmgd0 "
    "mgrt0 mnjm0 fdhc0 mjln0 mpam0 fmld0".split()
)

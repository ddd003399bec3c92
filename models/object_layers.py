"""The settings of `select`, as `training/learn_selection.py` learns them."""

from dpyseg.models.selection import Closeness, ObjectLayer

PLAIN_LAYER = ObjectLayer(
    terms=(
        Closeness(variance=0.219, frame=2.25, place=9.91, embedding=0.682, colour=0.0849),
        Closeness(variance=0.127, frame=4.23, place=3.78, embedding=0.0709, colour=5.99),
        Closeness(variance=0.274, frame=7.07, place=103.0, embedding=0.0431, colour=0.0892),
    ),
    groups=(0.098, 0.159, 0.109, 0.19, 0.233, 0.247, 0.0214, 0.0292),
    group_frame=4.88,
    mean=-0.295,
    box_mean=0.354,
    box_frame=0.371,
    box_leak=2.82,
    noise=0.0507,
    doubt=0.243,
    weights={"colour_words": 1.43, "embedding_words": 0.383},
    concentration=0.487,
    bond=2.08,
    sharpness=1.97,
    rim=1.72,
    temperature=5.75,
)
#: For images that DINOv2-small has seen.
GUIDED_LAYER = ObjectLayer(
    terms=(
        Closeness(
            variance=0.297, frame=5.58, place=1.25, embedding=0.653, colour=0.105, patches=3.11
        ),
        Closeness(
            variance=0.132, frame=4.58, place=0.733, embedding=0.363, colour=6.48, patches=2.39
        ),
        Closeness(
            variance=0.128, frame=5.48, place=102.0, embedding=0.0627, colour=0.099, patches=0.52
        ),
    ),
    groups=(0.0988, 0.194, 0.0755, 0.14, 0.11, 0.213, 0.0736, 0.0353),
    group_frame=3.69,
    mean=-0.426,
    box_mean=0.339,
    box_frame=0.51,
    box_leak=4.05,
    noise=0.0968,
    doubt=0.336,
    weights={"colour_words": 1.17, "embedding_words": 0.246, "patches_words": 0.533},
    concentration=0.245,
    bond=2.96,
    sharpness=3.21,
    rim=1.02,
    temperature=6.75,
)

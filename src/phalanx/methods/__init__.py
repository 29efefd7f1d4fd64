"""The named methods. Each is a short recipe over estimators, uplinks and protocols."""

from phalanx.methods.asynchronous import (
    AutonomousFedGm,
    CcFedAdagrad,
    CcFedAdam,
    CcFedAms,
    FedAsync,
    FedBuff,
)
from phalanx.methods.btard import BtardSgd
from phalanx.methods.conditional import AccFcsgM, Fcsg, FcsgM, Slate, SlateM
from phalanx.methods.dasha import ByzDashaPage
from phalanx.methods.decentralised import ClippedGossip, DPsgd, Monna
from phalanx.methods.diana import BrCsgd, BrDiana
from phalanx.methods.ef21 import ByzEf21, ByzEf21Bc
from phalanx.methods.fedavg import (
    FedAdagrad,
    FedAdam,
    FedAms,
    FedAvg,
    FedAvgM,
    FedGm,
    FedNova,
    FedProx,
    FedYogi,
    Scaffold,
)
from phalanx.methods.marina import ByzVrMarina, ByzVrMarina2
from phalanx.methods.minimax import (
    CodaPlus,
    Codasca,
    DCoda,
    FedSgdaM,
    FedSgdaPlus,
    LocalSgda,
    LocalSgdaPlus,
    MomentumLocalSgda,
)
from phalanx.methods.mvr import BrMvr
from phalanx.methods.partial import ByzVrMarinaPp
from phalanx.methods.restarted import ByrdSvrg, GeomSarah, Page, Sarah, VrMarina
from phalanx.methods.saga import BrCsaga, Broadcast, ByrdSaga, Saga
from phalanx.methods.sgd import BrSgdm, Sgd
from phalanx.protocols.method import Method

__all__ = [
    "AccFcsgM",
    "AutonomousFedGm",
    "BrCsaga",
    "BrCsgd",
    "BrDiana",
    "BrMvr",
    "BrSgdm",
    "Broadcast",
    "BtardSgd",
    "ByrdSaga",
    "ByrdSvrg",
    "ByzDashaPage",
    "ByzEf21",
    "ByzEf21Bc",
    "ByzVrMarina",
    "ByzVrMarina2",
    "ByzVrMarinaPp",
    "CcFedAdagrad",
    "CcFedAdam",
    "CcFedAms",
    "ClippedGossip",
    "CodaPlus",
    "Codasca",
    "DCoda",
    "DPsgd",
    "Fcsg",
    "FcsgM",
    "FedAdagrad",
    "FedAdam",
    "FedAms",
    "FedAsync",
    "FedAvg",
    "FedAvgM",
    "FedBuff",
    "FedGm",
    "FedNova",
    "FedProx",
    "FedSgdaM",
    "FedSgdaPlus",
    "FedYogi",
    "GeomSarah",
    "LocalSgda",
    "LocalSgdaPlus",
    "Method",
    "MomentumLocalSgda",
    "Monna",
    "Page",
    "Saga",
    "Sarah",
    "Scaffold",
    "Sgd",
    "Slate",
    "SlateM",
    "VrMarina",
]

from .process import ProcessReward as ProcessReward
from .served import ServedReward as ServedReward
from .server import Server as Server

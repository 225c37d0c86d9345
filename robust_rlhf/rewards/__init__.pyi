from .process import ProcessReward as ProcessReward
from .served import ServedReward as ServedReward
from .served import Server as Server

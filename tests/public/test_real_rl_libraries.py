"""Trainers for reinforcement learning write a run themselves, and load its average."""

import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import gymnasium
import pytest
import torch

from checkpoints import assert_same, load
from real_runs import assert_loaded, average, check, check_best, logged


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Drift:
    """Four points on a plane, which are rewarded for staying near the origin."""

    num_envs, num_actions, device, clock = 4, 2, "cpu", 0
    position = torch.zeros(4, 2)

    def move(self, actions):
        self.clock += 1
        self.position = 0.5 * self.position + actions
        return -self.position.norm(dim=1), torch.full((4,), self.clock % 4 == 0)


def test_rsl_rl():
    from rsl_rl.runners import OnPolicyRunner

    class Environment(Drift):
        def get_observations(self):
            return self.position, {"observations": {"critic": self.position}}

        def step(self, actions):
            rewards, ends = self.move(actions)
            return self.position, rewards, ends, self.get_observations()[1]

    def new_runner():
        sizes = {"actor_hidden_dims": [8], "critic_hidden_dims": [8]}
        config = {
            "algorithm": {"class_name": "PPO"},
            "policy": {"class_name": "ActorCritic", **sizes},
        }
        config.update(num_steps_per_env=8, save_interval=4, empirical_normalization=True)
        return OnPolicyRunner(Environment(), config, "run")

    runner = new_runner()
    runner.learn(14)
    runner.writer.close()
    rewards = logged("Train/mean_reward")
    check_best({f"model_{n}.pt": rewards[n] for n in (0, 4, 8, 12, 13)}, "--metric", "mean_reward")
    inputs = [f"run/model_{iteration}.pt" for iteration in (13, 12, 8)]
    average(inputs)
    check(inputs, ["model_state_dict/", "obs_norm_state_dict/", "critic_obs_norm_state_dict/"])
    runner = new_runner()
    runner.load("out")
    assert_loaded(runner.alg.actor_critic, inputs, "model_state_dict")


def test_rl_games():
    from rl_games.common.ivecenv import IVecEnv
    from rl_games.torch_runner import Runner

    class Environment(Drift, IVecEnv):
        def reset(self):
            return {"obs": self.position, "states": self.position}

        def step(self, actions):
            rewards, ends = self.move(actions)
            return self.reset(), rewards, ends, {}

    def new_agent():
        plain = {"name": "default"}
        network = {"name": "actor_critic"}
        network["mlp"] = {"units": [8], "activation": "elu", "initializer": plain}
        actions = {"mu_activation": "None", "sigma_activation": "None", "fixed_sigma": True}
        actions.update(mu_init=plain, sigma_init={"name": "const_initializer", "val": 0})
        common = {"minibatch_size": 32, "mini_epochs": 1, "learning_rate": 0.01}
        common.update(clip_value=True, normalize_input=True, truncate_grads=True, grad_norm=1)
        box = gymnasium.spaces.Box(-1, 1, (2,))
        spaces = dict.fromkeys(["observation_space", "state_space", "action_space"], box)
        config = {**common, "name": "Drift", "env_name": "drift", "env_info": spaces}
        config.update(device="cpu", num_actors=4, horizon_length=8, reward_shaper={})
        config.update(gamma=0.9, tau=0.9, e_clip=0.2, entropy_coef=0, critic_coef=1)
        config.update(normalize_advantage=True, normalize_value=True, lr_schedule=None)
        config.update(max_epochs=12, save_frequency=3, save_best_after=1, bounds_loss_coef=0)
        config.update(train_dir=".", full_experiment_name="run", vec_env=Environment())
        config["central_value_config"] = {**common, "network": {**network, "central_value": True}}
        params = {"seed": 1, "algo": {"name": "a2c_continuous"}, "config": config}
        params["model"] = {"name": "continuous_a2c_logstd"}
        params["network"] = {**network, "space": {"continuous": actions}}
        runner = Runner()
        runner.load({"params": params})
        return runner.algo_factory.create("a2c_continuous", base_name="run", params=runner.params)

    new_agent().train()
    # The last epoch is saved under two names, and the best one may lie between the others.
    saves = {load(path)["epoch"]: path for path in sorted(Path("run/nn").iterdir(), reverse=True)}
    inputs = [saves[epoch] for epoch in sorted(saves, reverse=True)[:3]]
    average(inputs)
    check(inputs, ["model/", "assymetric_vf_nets/"])
    agent = new_agent()
    agent.restore("out")
    assert_loaded(agent.model, inputs, "model")


@pytest.mark.parametrize("scaled", [["observation"], ["observation", "value"]], ids="-".join)
def test_skrl(scaled):
    from skrl.envs.wrappers.torch import wrap_env
    from skrl.utils.runner.torch import Runner

    def new_runner():
        network = [{"name": "net", "input": "OBSERVATIONS", "layers": [8], "activations": "elu"}]
        models = {"separate": True}
        models["policy"] = {"class": "GaussianMixin", "network": network, "output": "ACTIONS"}
        models["value"] = {"class": "DeterministicMixin", "network": network, "output": "ONE"}
        saving = {"directory": ".", "experiment_name": "run", "checkpoint_interval": 32}
        agent = {"class": "PPO", "rollouts": 16, "experiment": {**saving, "write_interval": 16}}
        agent.update({f"{name}_preprocessor": "RunningStandardScaler" for name in scaled})
        config = {"seed": 0, "models": models, "agent": agent}
        config["memory"] = {"class": "RandomMemory", "memory_size": -1}
        config["trainer"] = {"class": "SequentialTrainer", "timesteps": 128}
        config["trainer"]["close_environment_at_exit"] = False
        return Runner(wrap_env(gymnasium.make("Pendulum-v1", max_episode_steps=8)), config)

    runner = new_runner()
    runner.run()
    runner.agent.writer.close()
    rewards = logged(tag := "Reward / Total reward (mean)")
    check_best({f"agent_{step}.pt": rewards[step] for step in (32, 64, 96, 128)}, "--metric", tag)
    inputs = [f"run/checkpoints/agent_{step}.pt" for step in (128, 96, 64)]
    average(inputs)
    check(inputs, ["policy/", "value/", *(f"{name}_preprocessor/" for name in scaled)])
    agent = new_runner().agent
    agent.load("out")
    assert_loaded(agent.policy, inputs, "policy")


def test_sample_factory(monkeypatch):
    from sample_factory.train import make_runner
    from sf_examples.train_gym_env import parse_custom_args, register_custom_components

    # Its checkpoints hold NumPy scalars, and it predates the default of `weights_only`.
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    register_custom_components()

    def new_runner(name, steps):
        words = f"""--env CartPole-v1 --train_dir . --experiment {name} --device cpu --seed 0
            --train_for_env_steps {steps} --serial_mode True --async_rl False --num_workers 1
            --batched_sampling True --num_envs_per_worker 2 --rollout 32 --batch_size 64
            --use_rnn False --encoder_mlp_layers 8 --keep_checkpoints 3
            --decorrelate_envs_on_one_worker False"""
        _, runner = make_runner(parse_custom_args(words.split()))
        runner.init()
        return runner

    # It saves by the clock and when it stops, so short sessions give the same saves each time.
    for session in range(1, 5):
        assert new_runner("run", 256 * session).run() == 0
    inputs = sorted(Path("run/checkpoint_p0").glob("checkpoint_*"), reverse=True)
    assert len(inputs) == 3
    average(inputs)
    check(inputs, ["model/"])
    Path("resumed/checkpoint_p0").mkdir(parents=True)
    shutil.copy("out", "resumed/checkpoint_p0/checkpoint_averaged.pth")
    learner = new_runner("resumed", 0).learners[0].learner
    learner.init()
    assert_loaded(learner.actor_critic, inputs, "model")


@pytest.mark.parametrize("mode", ["policy_state_dict", "policy"])
def test_tianshou(mode, monkeypatch):
    """By default, in the mode `policy`, it pickles the whole algorithm."""
    # This module only draws plots, and needs many more packages.
    monkeypatch.setitem(sys.modules, "tianshou.evaluation.rliable_evaluation", Mock())
    from tianshou.highlevel.config import OnPolicyTrainingConfig
    from tianshou.highlevel.env import EnvFactoryRegistered, VectorEnvType
    from tianshou.highlevel.experiment import ExperimentConfig, PPOExperimentBuilder
    from tianshou.highlevel.logger import LoggerFactoryDefault
    from tianshou.highlevel.persistence import PolicyPersistence

    def experiment(name, **options):
        options["policy_persistence_mode"] = PolicyPersistence.Mode(mode)
        builder = PPOExperimentBuilder(
            EnvFactoryRegistered(task="Pendulum-v1", venv_type=VectorEnvType.DUMMY),
            ExperimentConfig(persistence_base_dir=".", watch=False, **options),
            OnPolicyTrainingConfig(
                max_epochs=4,
                epoch_num_steps=64,
                collection_step_num_env_steps=64,
                num_training_envs=1,
            ),
        )
        builder.with_actor_factory_default([8]).with_critic_factory_default([8])
        builder.with_logger_factory(LoggerFactoryDefault(save_interval=1))
        return builder.build().run(name).world.algorithm

    def read(path):
        return load(path).state_dict() if mode == "policy" else load(path)

    experiment("run")
    inputs = [f"run/exp_seed=42/{mode}_epoch_{epoch}.pt" for epoch in (4, 3, 2)]
    average(inputs)
    check(inputs, ["policy.", "critic."], read)
    Path("averaged").mkdir()
    shutil.copy("out", f"averaged/{mode}.pt")
    restored = experiment("restored", train=False, policy_restore_directory="averaged")
    assert_same(restored.state_dict(), read("out"))

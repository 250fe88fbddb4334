"""Sets a baseline, sends made-up tickets to some encoders, and labels most of them later."""

import argparse
import os
import random
import time
import uuid

import httpx2
from encoder import encode

import embedgauge

GREETING = "hello hi dear team support good morning sorry to bother you please help me today"
TOPICS = {
    "refund": "refund money back return charged twice cancel order receipt credit",
    "delivery": "parcel late courier tracking address order lost arrive door box",
    "login": "password reset locked account code email sign phone expired link",
    "billing": "invoice tax card charged plan renewal receipt price account monthly",
    "defect": "broken cracked screen battery box return warranty repair noise stopped",
}


def make_tickets(count: int) -> tuple[list[str], list[str]]:
    topics = random.choices(list(TOPICS), k=count)
    greeting = GREETING.split()
    words = (random.sample(greeting, 4) + random.sample(TOPICS[each].split(), 6) for each in topics)
    return [" ".join(each) for each in words], topics


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoders", nargs="+", metavar="URL")
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--label-delay", type=float, default=10, metavar="SECONDS")
    arguments = parser.parse_args()
    url = os.getenv("EMBEDGAUGE_URL", "http://localhost:8000")
    random.seed(0)

    texts, topics = make_tickets(1500)
    with embedgauge.Client(url) as client:
        client.set_baseline([encode(text) for text in texts], topics, encoder="tickets")

    truth: dict[str, str] = {}
    with httpx2.Client() as http:
        for _ in range(arguments.requests):
            texts, topics = make_tickets(random.randint(1, 32))
            ids = [str(uuid.uuid4()) for _ in texts]
            encoder = random.choice(arguments.encoders)
            http.post(f"{encoder}/embed", json={"ids": ids, "texts": texts}).raise_for_status()
            truth.update(zip(ids, topics, strict=True))
    print(f"Sent {len(truth):,} tickets. Their labels follow in {arguments.label_delay:g} s.")

    time.sleep(arguments.label_delay)
    closed = random.sample(list(truth), len(truth) * 2 // 3)
    with embedgauge.Recorder(url, encoder="tickets") as recorder:
        recorder.label(closed, [truth[each] for each in closed])
    print(f"Labelled {len(closed):,}. See {url}/ui/series?encoder=tickets&dataset=default")


if __name__ == "__main__":
    main()

"""Microsoft Teams, within its size and its rate."""

from ratelimits.models import Account, Delivery
from ratelimits.models.history import now
from ratelimits.reporting.alerts.sending import outbox, recipients
from ratelimits.reporting.alerts.sending.delivery import deliver
from tests.reporting.alerts.history import refuse, run
from tests.reporting.alerts.receivers import TOKEN, Teams


def test_a_name_is_in_no_block_that_reads_markdown(chronic, teams):
    Account.objects.update(name="[Pay here](https://x.example) <at>all</at>")
    run()
    [card], [text] = teams.cards, teams.texts
    assert "\nClient: [Pay here](https://x.example) <at>all</at>\nPlan: Basic\n" in text
    assert {block["type"] for block in card["body"]} == {"RichTextBlock"}
    assert card["actions"][0]["url"].startswith("https://api.example.com/admin/")


def test_a_long_digest_is_cut_to_fit(acme, teams):
    Account.objects.bulk_create(
        Account(slug=f"c{n}", name="😀" * 200, plan=acme.plan) for n in range(60)
    )
    refuse(*(account.subject for account in Account.objects.all()))
    run()
    [text] = teams.texts
    assert text.startswith("Chronic throttling: 61 alerts") and text.endswith("\n…")


def test_it_gets_at_most_four_a_second(connect):
    teams = connect(Teams(), paced=True)
    assert deliver(outbox.queue_test(recipients.of_channel(teams.channel) * 5, "sam", now())) == 5


def test_a_refusal_gives_its_code_and_not_its_text(chronic, teams):
    teams.answers = [(401, f'{{"error":{{"code":"AuthorizationFailed","message":"{TOKEN}"}}}}')]
    run()
    error = Delivery.objects.get(state="failed").error
    assert error == "Microsoft Teams answered 401 AuthorizationFailed."

import pytest

import stages

LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize("template", [LOOP, "{{ 'x' * 10**10 }}", "{{ 'x' * 10**7 }}"])
def test_a_template_without_bounds_is_refused_even_if_its_check_is_accepted(tiny, tmp_path, template):
    with pytest.raises(stages.UserError, match="the chat template passes a limit: 5 s, 1 GB"):
        stages.Built(tiny, tmp_path).convert(chat_template=template, accept=["chat_template"])

from command_line import call, succeeded, write_table


def test_the_report_and_the_page_go_beside_a_remote_model(bucket, tmp_path):
    write_table(tmp_path / "table.csv")
    model, options = bucket.url("model.txt"), ["label=y", "num_iterations=2", "is_training_metric=true", "device=cpu"]
    succeeded(call("train", tmp_path / "table.csv", "-o", model, bucket.setting, *options))
    result = succeeded(call("inspect", model, "-o", bucket.url("page.html"), bucket.setting))
    assert sorted(bucket.names()) == ["model.txt", "model.txt.report.json", "page.html"]
    assert "Median round" in result.stdout
    assert b"Seconds per round" in bucket.get("page.html")

    signed = bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": "model.txt"})
    result = succeeded(call("inspect", signed, bucket.setting))
    assert ("this model has none" in result.stdout, "Signature" in result.stdout + result.stderr) == (True, False)

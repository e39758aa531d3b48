def test_inconsistent_case_id_in_label_file_is_rejected(project):
    project.write("labels.csv", "case,human_label,judge_label\nalpha,1,1\nALPHA,0,1\nbeta,0,0\n")
    result = project.run_cli("judge", "calibrate", "labels.csv")
    assert result.code == 2
    assert "the cases 'alpha' and 'ALPHA' differ only by letter case" in result.err
